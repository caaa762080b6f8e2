"""The duties of the one rank that writes a run: log, evaluate and save."""

import time
from contextlib import suppress
from typing import Any

import torch

from toolkit.config.base import BaseConfig
from toolkit.envs import EnvSource
from toolkit.envs.source import env_name
from toolkit.errors import CannotWrite, notice, suggest
from toolkit.run.checkpoint import Checkpoint, write_checkpoint
from toolkit.run.collecting import Collecting
from toolkit.run.curves import draw_curves
from toolkit.run.evaluation import play_episodes
from toolkit.run.folder import RunFolder
from toolkit.run.hardware import describe_machine
from toolkit.run.loggers import Dashboard
from toolkit.run.metrics import append_row, read_rows, rewind_rows
from toolkit.run.progress import Progress
from toolkit.run.signals import Signals
from toolkit.run.state import RunState

# A failure in the middle of an update falls back to a copy of the state that is about this old at most.
_SECONDS_BETWEEN_COPIES = 1.0
_SHORTER = {"return_mean": "return", "length_mean": "length"}


class Keeper:
    def __init__(
        self,
        config: BaseConfig,
        folder: RunFolder,
        state: RunState,
        env: EnvSource,
        signals: Signals,
        collecting: Collecting,
        is_over: bool,
    ) -> None:
        """`env` is the one to evaluate in. `is_over` says that no batch is left to train on."""
        self._config, self._folder, self._state, self._signals = config, folder, state, signals
        self._env, self._collecting = env.for_evaluation(config.eval_max_episode_steps), collecting
        self._device: torch.device = state.model.device
        self._machine = describe_machine(self._device)  # now, because a card that fails later cannot be asked
        self._evaluation: tuple[int, dict[str, Any]] | None = None
        frames, summary = state.counters.frames, folder.read_summary() or {}
        is_done = is_over and summary.get("status") in ("finished", "solved") and summary["frames"] == frames
        # A run that has ended keeps its summary until there is a new one to put in its place.
        self._ending = summary if is_done else None
        self.has_ended = False
        if (best := folder.best_scores())[0] is not None:  # it may be newer than the checkpoint
            state.counters.best_return, state.counters.best_figure = best
        self._has_warned = False
        self._copy_state()
        if not is_done:
            self._write_summary("running", self._last_good)  # first, because it marks the folder as a run's
            folder.write_config(state.settings)
            folder.remove_partial_files()
            rewind_rows(folder.metrics, frames - (state.counters.owed_since is not None))
        self._dashboard = Dashboard(config.logger, folder, config.recipe, state.settings)
        preset = "" if config.preset == "none" else f" with preset {config.preset}"
        start = f"Resuming at {frames:,} frames:" if frames else "Training"
        notice(
            f"{start} {config.recipe} on {env_name(config.env)}{preset}, on {self._device}, in {folder.path}"
        )
        self._last_row = (frames, state.wall_s())
        self.progress = Progress(frames, config.frames)

    @property
    def evaluation(self) -> dict[str, Any] | None:
        return self._evaluation[1] if self._evaluation else None

    def refresh_recent(self, frames_before: int) -> None:
        """Before `after_batch`: if that will write a row, its return becomes the recent one."""
        evaluates = self._wants_evaluation(frames_before) and self._collecting.can_pause()
        if evaluates or self._is_due(self._config.log_every or 1, frames_before):
            self._state.metrics.refresh_recent()

    def _is_due(self, every: int, frames_before: int) -> bool:
        return every > 0 and self._state.counters.frames // every > frames_before // every

    def _wants_evaluation(self, frames_before: int) -> bool:
        counters = self._state.counters
        is_owed = counters.evaluation_waits or counters.owed_since is not None
        return is_owed or self._is_due(self._config.eval_every, frames_before)

    def after_batch(self, frames_before: int, is_last: bool) -> None:
        config, is_wanted = self._config, self._wants_evaluation(frames_before)
        evaluates = is_last or (is_wanted and self._collecting.can_pause())
        self._state.counters.evaluation_waits = is_wanted and not evaluates
        if evaluates:
            self._state.counters.owed_since = frames_before  # a stop now leaves the row to the resumed run
            self._evaluate()
        self._state.counters.owed_since = None
        if evaluates or not config.log_every or self._is_due(config.log_every, frames_before):
            self._write_row()
        if self._is_due(config.save_every, frames_before):
            self._save(self._copy_state())
        elif time.perf_counter() - self._copied_at > _SECONDS_BETWEEN_COPIES:
            self._copy_state()

    def finish(self, status: str) -> dict[str, Any]:
        """Save for the last time, and return the final evaluation."""
        self.progress.close()
        if self._ending and not self._state.has_new_settings:
            self._dashboard.close()
            return self._ending["evaluation"]
        evaluation = self._evaluate()
        if not self._state.counters.epochs:  # there was no batch to write a row after
            self._write_row()
        self._save(self._copy_state())
        self._folder.write_config(self._state.settings)
        self._write_summary(status, self._last_good, evaluation=evaluation)
        self.has_ended = True
        self._dashboard.close()
        self._draw()
        return evaluation

    def abandon(self, error: BaseException | None, state_is_whole: bool, is_empty: bool) -> None:
        """Save the last good state after a failure, or after a signal if there is no `error`.

        A new run that fails while it `is_empty` leaves nothing, so that its command can be given again.
        """
        was_over, self.has_ended = self.has_ended or self._ending, True
        self.progress.close()
        if error and is_empty and not (was_over or self._state.is_resumed):
            self._folder.erase()
        elif not was_over:
            self._save_last(error, state_is_whole)
        self._dashboard.close(failed=error is not None)

    def _save_last(self, error: BaseException | None, state_is_whole: bool) -> None:
        if state_is_whole:
            with suppress(Exception):  # a NaN, or a card that no longer answers: the earlier copy stands
                self._copy_state()
        good, cause = self._last_good, {"error": f"{type(error).__name__}: {error}"} if error else {}
        try:
            try:
                whole = self._with_bulky(good, self._folder.pages)
            except Exception as lost:
                if self._folder.checkpoints():  # a resume would take this one, and so lose the memory
                    raise CannotWrite(
                        f"The replay memory cannot be saved: {str(lost).rstrip('.')}."
                    ) from lost
                notice(f"warning: the replay memory cannot be kept ({lost}), so the run is saved without.")
                whole = good
            self._folder.save(whole)
        except CannotWrite as save_error:
            if not isinstance(error, CannotWrite):
                notice(f"warning: {save_error} Earlier checkpoints are intact.")
            good = good | {"frames": max([0, *(int(file.stem) for file in self._folder.checkpoints())])}
        else:
            notice(f"Saved at {good['frames']:,} frames in {self._folder.path}. It can be resumed.")
        with suppress(CannotWrite):
            self._write_summary("failed" if error else "interrupted", good, **cause)
            self._draw()

    def _evaluate(self) -> dict[str, Any]:
        config, state, counters = self._config, self._state, self._state.counters
        if self._evaluation is None or self._evaluation[0] != counters.frames:
            self._collecting.pause()
            with self._signals.interruptible():
                scores = play_episodes(
                    state.model,
                    self._env,
                    config.eval_episodes,
                    config.seed,
                    config.eval_sample,
                    self._folder.paths,
                    config.env_timeout,
                )
            self._evaluation, counters.owed_since = (counters.frames, scores), None
            # Names with a slash break a figure down by task, and are left to the summary.
            names = [name for name in scores if name not in ("returns", "episodes") and "/" not in name]
            state.metrics.add({f"eval_{_SHORTER.get(name, name)}": scores[name] for name in names})
            counters.eval_return = scores["return_mean"]
            if self._is_best(figure := self._figure(scores), scores["return_mean"]):
                counters.best_return, counters.best_figure = scores["return_mean"], figure
                write_checkpoint(self._folder.best, state.capture())
        return self._evaluation[1]

    def _figure(self, scores: dict[str, Any]) -> float | None:
        """What `best_by` names, so that more is better. None leaves the choice to the return."""
        wanted = self._config.best_by
        if wanted == "return":
            return None
        direction, _, name = (
            wanted.partition(":") if wanted[:4].lower() in ("min:", "max:") else ("", "", wanted)
        )
        figures = {_SHORTER.get(key, key): value for key, value in scores.items() if isinstance(value, float)}
        known = {f"eval_{key}": value for key, value in figures.items()} | scores | figures
        if isinstance(found := known.get(name.strip()), float):
            return -found if direction.lower() == "min" else found
        if not self._has_warned:
            self._has_warned = True
            notice(
                f"warning: --best-by: the evaluation has no {name}.{suggest(name, figures)} It has "
                f"{', '.join(figures)}. Until it has, the return picks best.pt."
            )
        return None

    def _is_best(self, figure: float | None, mean_return: float) -> bool:
        counters = self._state.counters
        if figure is None and counters.best_figure is not None:
            return False
        if counters.best_return is None or (figure is not None and counters.best_figure is None):
            return True
        return (figure or 0, mean_return) >= (counters.best_figure or 0, counters.best_return)

    def _write_row(self) -> None:
        state, (frames_then, then) = self._state, self._last_row
        frames, now = self._last_row = (state.counters.frames, state.wall_s())
        if frames > frames_then:
            state.metrics.add({"fps": (frames - frames_then) / (now - then)})
        row = {"frames": frames, "wall_s": round(now, 4), "epochs": state.counters.epochs}
        row |= state.metrics.take_means()
        append_row(self._folder.metrics, row)
        self._dashboard.write(row)
        self.progress.update(frames, row)

    def _copy_state(self) -> Checkpoint:
        self._last_good: Checkpoint = self._state.capture()
        self._with_bulky = self._state.bulky_as_of_now()
        self._copied_at = time.perf_counter()
        return self._last_good

    def _save(self, checkpoint: Checkpoint) -> None:
        self._folder.save(self._with_bulky(checkpoint, self._folder.pages))

    def _write_summary(self, status: str, checkpoint: Checkpoint, **details: Any) -> None:
        summary: dict[str, Any] = {"status": status, "evaluation": None}
        summary |= {
            name: checkpoint[name] for name in ("frames", "wall_s", "epochs", "recipe", "best_return")
        }
        summary["compiled"] = any(
            getattr(part, "compiled", False) is True for part in self._state.tracked.values()
        )
        self._folder.write_summary(summary | details | self._machine)

    def _draw(self) -> None:
        title = f"{self._config.recipe} on {env_name(self._config.env)}, seed {self._config.seed}"
        draw_curves(read_rows(self._folder.metrics), title, self._folder.curves)
