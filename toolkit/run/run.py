"""The life of one training run."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from tensordict import TensorDict

from toolkit.collect import Collector
from toolkit.config import RunConfig
from toolkit.envs import EnvSource
from toolkit.errors import notice
from toolkit.models import ActorCritic
from toolkit.parallel import Ranks
from toolkit.run.checkpoint import Checkpoint, write_checkpoint
from toolkit.run.curves import draw_curves
from toolkit.run.evaluation import play_episodes
from toolkit.run.folder import RunFolder
from toolkit.run.hardware import describe_machine, pick_device, require_memory
from toolkit.run.metrics import Metrics, read_rows
from toolkit.run.progress import Progress
from toolkit.run.signals import Signals, Stopped
from toolkit.run.state import RunState
from toolkit.run.stored import require_fit
from toolkit.seeds import Stream, derive_seed

# A failure in the middle of an update falls back to a copy of the state that is about this old at most.
_SECONDS_BETWEEN_COPIES = 1.0


@dataclass(frozen=True)
class Result:
    """How a run ended: `finished` at its budget, or `solved` at its `stop_at`."""

    path: Path
    status: str
    frames: int
    wall_s: float
    evaluation: dict[str, Any]

    def __str__(self) -> str:
        score = "{return_mean:.1f} ± {return_std:.1f} over {episodes} episodes".format(**self.evaluation)
        ending = f"{self.status.capitalize()} at {self.frames:,} frames in {self.wall_s:.0f} s"
        return f"{ending}\nScore: {score}\nRun: {self.path}"


class Run:
    """Counts, logs, evaluates, saves and stops, between a recipe's batches.

    Use it as a context manager. However the block ends, the last good state is saved.
    """

    result: Result

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self.ranks = Ranks()
        self.device = pick_device(config.device)
        self.env = EnvSource(config.env, config.env_kwargs, config.max_episode_steps)
        require_memory(self.env.spaces, config.envs * config.steps)
        self._state = RunState(config, config.recipe)
        self._signals = Signals()
        self._cleanup = ExitStack()
        self._last_good: Checkpoint | None = None
        self._updating = False
        self._evaluation: tuple[int, dict[str, Any]] | None = None

    @property
    def frames(self) -> int:
        """Frames trained on before the present batch."""
        return self._state.counters.frames

    @property
    def epochs(self) -> int:
        """Batches trained on before the present one."""
        return self._state.counters.epochs

    @property
    def progress(self) -> float:
        """The share of the budget that was spent before the present batch, for schedules."""
        return min(1.0, self.frames / self._config.frames)

    def make_model(self) -> ActorCritic:
        """The network that the config describes, for this run's env and on its device."""
        return ActorCritic.from_config(self.env.spaces, self._config).to(self.device)

    def track(self, *, model: ActorCritic, learner: Any, **others: Any) -> None:
        """Save these in every checkpoint, and restore them now on resume. Each has a `state_dict`."""
        self._model = model
        self._state.tracked = {"model": model, "learner": learner, "metrics": self._metrics, **others}
        self._state.restore()

    def log(self, metrics: Mapping[str, Any] | None = None, **named: Any) -> None:
        """Add numbers to the next row of `metrics.jsonl`. Several under one name are averaged."""
        self._metrics.add({**(metrics or {}), **named})

    def batches(self, collector: Collector) -> Iterator[TensorDict]:
        """Yield batches, on the run's device, until the budget is spent or `stop_at` is passed."""
        self._begin()
        if not self._is_over():
            self._cleanup.callback(collector.close)
            collector.start(self.frames)
        while not self._is_over():
            began = time.perf_counter()
            with self._signals.interruptible():
                collected = collector.collect()
            batch, arrived = collected.batch.to(self.device), time.perf_counter()
            self._updating = True
            self._model.observe(batch, self.ranks.sum)
            self._metrics.add_episodes(collected.episodes)
            self._in_hand = collected.frames
            yield batch
            self.log(collected.metrics, collect_s=arrived - began, learn_s=time.perf_counter() - arrived)
            self._after_batch()

    def __enter__(self) -> Self:
        config = self._config
        labels = (config.recipe, self.env.name.rpartition(":")[2], f"seed{config.seed}")
        self._folder = RunFolder(config.out) if config.out else RunFolder.new(*labels)
        self._metrics = Metrics(self._folder.metrics)
        with ExitStack() as cleanup:
            cleanup.callback(self._folder.release)
            self._folder.claim(config.resume)
            if config.resume and (checkpoint := self._folder.last_checkpoint()):
                self._state.resume_from(checkpoint)
                require_fit(self.env, ActorCritic.from_description(checkpoint["model"]))
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.threads)
            torch.manual_seed(derive_seed(config.seed, Stream.WEIGHTS))
            self._signals.install()
            cleanup.callback(self._signals.restore)
            self._held = cleanup.pop_all()
        self._clock_zero = time.perf_counter() - self._state.counters.wall_s
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._held, self._cleanup:
            if self._last_good is not None:
                if error is None:
                    try:
                        return self._finish()
                    except BaseException as late_error:
                        self._abandon(late_error)
                        raise
                self._abandon(error)
            elif isinstance(error, Stopped):
                raise self._signals.exit() from None

    def _begin(self) -> None:
        config = self._config
        if not self._state.tracked:
            raise RuntimeError("Call run.track(model=..., learner=...) before run.batches().")
        self._folder.write_config(self._state.settings)
        self._metrics.rewind(self.frames)
        self._copy_state()
        self._write_summary("running")
        preset = "" if config.preset == "none" else f" with preset {config.preset}"
        start = f"Resuming at {self.frames:,} frames:" if self.frames else "Training"
        notice(
            f"{start} {config.recipe} on {self.env.name}{preset}, on {self.device}, in {self._folder.path}"
        )
        self._last_row = (self.frames, self._wall_s())
        self._progress = Progress(self.frames, config.frames)
        self._cleanup.callback(self._progress.close)

    def _after_batch(self) -> None:
        config, counters = self._config, self._state.counters
        before = counters.frames
        counters.frames += self._in_hand
        counters.epochs += 1

        def is_due(every: int) -> bool:
            return every > 0 and counters.frames // every > before // every

        if (std := self._model.action_std()) is not None:
            self.log(policy_std=std.mean())
        self._updating = False
        evaluates = is_due(config.eval_every) or self._is_over()
        try:
            if evaluates:
                self._evaluate()
        finally:
            if evaluates or not config.log_every or is_due(config.log_every):
                self._write_row()
        if is_due(config.save_every):
            self._folder.save(self._copy_state())
        elif time.perf_counter() - self._copied_at > _SECONDS_BETWEEN_COPIES:
            self._copy_state()

    def _is_solved(self) -> bool:
        goal, running = self._config.stop_at, self._metrics.running_return
        return goal is not None and running is not None and running > goal

    def _is_over(self) -> bool:
        return self.frames >= self._config.frames or self._is_solved()

    def _evaluate(self) -> dict[str, Any]:
        if self._evaluation is None or self._evaluation[0] != self.frames:
            config, counters = self._config, self._state.counters
            with self._signals.interruptible():
                scores = play_episodes(self._model, self.env, config.eval_episodes, config.seed, sample=False)
            self._evaluation = (self.frames, scores)
            means = {
                name.removesuffix("_mean"): scores[name] for name in scores.keys() - {"returns", "episodes"}
            }
            self.log({f"eval_{name}": means[name] for name in sorted(means)})
            if counters.best_return is None or scores["return_mean"] >= counters.best_return:
                counters.best_return = scores["return_mean"]
                write_checkpoint(self._folder.best, self._capture())
        return self._evaluation[1]

    def _write_row(self) -> None:
        (frames_then, then), now = self._last_row, self._wall_s()
        self._last_row = (self.frames, now)
        self.log(fps=(self.frames - frames_then) / (now - then))
        row = self._metrics.write_row(frames=self.frames, wall_s=round(now, 4), epochs=self.epochs)
        self._progress.update(self.frames, row)

    def _wall_s(self) -> float:
        return time.perf_counter() - self._clock_zero

    def _capture(self) -> Checkpoint:
        self._state.counters.wall_s = self._wall_s()
        return self._state.capture()

    def _copy_state(self) -> Checkpoint:
        self._last_good, self._copied_at = self._capture(), time.perf_counter()
        return self._last_good

    def _finish(self) -> None:
        if self._updating:  # the recipe left its loop with `break`
            self._after_batch()
        self._cleanup.close()
        self._folder.save(self._copy_state())
        evaluation = self._evaluate()
        status = "solved" if self._is_solved() else "finished"
        self._write_summary(status, evaluation=evaluation)
        self._draw()
        self.result = Result(self._folder.path, status, self.frames, self._wall_s(), evaluation)

    def _abandon(self, error: BaseException) -> None:
        """Save the last good state after a signal or a failure."""
        self._signals.ignore()
        self._progress.close()
        stopped = self._signals.received is not None
        try:
            if not self._updating:
                self._copy_state()
        except FloatingPointError:
            pass  # the earlier copy stands
        assert self._last_good is not None
        self._state.counters.frames = self._last_good["frames"]
        self._state.counters.epochs = self._last_good["epochs"]
        try:
            self._folder.save(self._last_good)
            cause = {} if stopped else {"error": f"{type(error).__name__}: {error}"}
            self._write_summary("interrupted" if stopped else "failed", **cause)
            notice(f"Saved at {self.frames:,} frames in {self._folder.path}. It can be resumed.")
            self._draw()
        except (OSError, RuntimeError) as save_error:
            notice(f"warning: the last save failed ({save_error}). Earlier checkpoints are intact.")
        if stopped:
            raise self._signals.exit() from None

    def _write_summary(self, status: str, **details: Any) -> None:
        summary = {"status": status, "frames": self.frames, "wall_s": round(self._wall_s(), 3)}
        summary |= {"epochs": self.epochs, "recipe": self._config.recipe, "evaluation": None}
        summary |= {"best_return": self._state.counters.best_return}
        summary |= {"compiled": getattr(self._state.tracked["learner"], "compiled", False)}
        self._folder.write_summary(summary | details | describe_machine(self.device))

    def _draw(self) -> None:
        title = f"{self._config.recipe} on {self.env.name}, seed {self._config.seed}"
        draw_curves(read_rows(self._folder.metrics), title, self._folder.curves)
