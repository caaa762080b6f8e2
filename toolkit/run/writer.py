"""The duties of the one rank that writes a run: log, evaluate and save."""

import math
import time
from contextlib import suppress
from typing import Any

from tensordict import TensorDict

from toolkit.config.base import BaseConfig
from toolkit.config.criteria import criterion
from toolkit.config.fields import settings_of
from toolkit.envs import EnvSource
from toolkit.envs.source import env_name
from toolkit.errors import CannotWrite, notice
from toolkit.run.collecting import Collecting
from toolkit.run.curves import draw_curves
from toolkit.run.judging import Judge
from toolkit.run.loggers import Dashboard
from toolkit.run.progress import Progress
from toolkit.run.saver import Saver
from toolkit.run.signals import Signals
from toolkit.run.state import RunState
from toolkit.store.checkpoint import write_checkpoint
from toolkit.store.folder import RunFolder
from toolkit.store.rows import append_row, read_rows, rewind_rows

_SECONDS_BETWEEN_DRAWINGS, _MOST_SHARE_FOR_DRAWING = 60.0, 0.01


class Writer:
    def __init__(
        self,
        config: BaseConfig,
        folder: RunFolder,
        state: RunState,
        env: EnvSource,
        signals: Signals,
        collecting: Collecting,
        held_out: TensorDict | None,
        is_over: bool,
    ) -> None:
        """`env` is the one to evaluate in, or else `held_out` is. `is_over` says that no batch is left."""
        self._config, self._folder, self._state, self._signals = config, folder, state, signals
        self._collecting = collecting
        self._evaluation: tuple[int, dict[str, Any]] | None = None
        frames, summary = state.counters.frames, folder.read_summary() or {}
        is_done = is_over and summary.get("status") in ("finished", "solved") and summary["frames"] == frames
        # A run that has ended keeps its summary until there is a new one to put in its place.
        self._ending = summary if is_done else None
        self.has_ended = False
        self._judge = Judge(config, folder, state, env, held_out)
        self._saver = Saver(folder, state, _facts(config, env))
        self._next_drawing = time.monotonic() + _SECONDS_BETWEEN_DRAWINGS
        if not is_done:
            self._saver.write_summary("running")  # first, because it marks the folder as a run's
            folder.write_config(state.settings)
            folder.remove_partial_files()
            is_row_owed = state.counters.owed_since is not None  # the last batch's will be written again
            rewind_rows(folder.metrics, frames - 1 if is_row_owed else frames)
        self._dashboard = Dashboard(config.logger, folder, config.recipe, state.settings)
        device = state.model.device
        preset = "" if config.preset == "none" else f" with preset {config.preset}"
        start = f"Resuming at {frames:,} frames:" if frames else "Training"
        notice(f"{start} {config.recipe} on {env_name(config.env)}{preset}, on {device}, in {folder.path}")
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
            self._saver.save()
        else:
            self._saver.copy_state_if_old()
        if not is_last and time.monotonic() > self._next_drawing:
            self._redraw()

    def finish(self, status: str, time_budget: float | None) -> dict[str, Any]:
        """Save for the last time, and return the final evaluation."""
        self.progress.close()
        if self._ending and not self._state.has_new_settings:
            self._dashboard.close()
            return self._ending["evaluation"]
        evaluation = self._evaluate()
        if not self._state.counters.epochs:  # there was no batch to write a row after
            self._write_row()
        self._saver.save()
        self._folder.write_config(self._state.settings)
        self._saver.write_summary(status, evaluation=evaluation, time_budget=time_budget)
        self.has_ended = True
        self._dashboard.close()
        self._draw()
        return evaluation

    def abandon(self, error: BaseException | None, is_between_updates: bool, is_failed_start: bool) -> None:
        """Save the last good state after a failure, or after a signal if there is no `error`.

        A new run's failed start leaves nothing, so that its command can be given again.
        """
        was_over, self.has_ended = self.has_ended or self._ending, True
        self.progress.close()
        if error and is_failed_start and not (was_over or self._state.is_resumed):
            self._folder.erase()
        elif not was_over:
            self._saver.save_last(error, is_between_updates)
            with suppress(CannotWrite):
                self._draw()
        self._dashboard.close(failed=error is not None)

    def _evaluate(self) -> dict[str, Any]:
        counters = self._state.counters
        if self._evaluation is None or self._evaluation[0] != counters.frames:
            self._collecting.pause()
            with self._signals.interruptible():
                scores = self._judge.scores()
            self._evaluation, counters.owed_since = (counters.frames, scores), None
            if self._judge.take(scores):
                write_checkpoint(self._folder.best, self._state.capture())
        return self._evaluation[1]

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

    def _redraw(self) -> None:
        began = time.monotonic()
        with suppress(CannotWrite):  # a checkpoint will say so, if it lasts
            self._draw()
        spent = time.monotonic() - began
        self._next_drawing = began + max(_SECONDS_BETWEEN_DRAWINGS, spent / _MOST_SHARE_FOR_DRAWING)

    def _draw(self) -> None:
        title = f"{self._config.recipe} on {env_name(self._config.env)}, seed {self._config.seed}"
        random = (self._state.random_play or {}).get("return_mean")
        draw_curves(read_rows(self._folder.metrics), title, self._folder.curves, random)


def _facts(config: BaseConfig, env: EnvSource) -> dict[str, Any]:
    """What `compare` and `diagnose` need to know of the recipe and the env, neither of which they import."""
    declared = {name: own for name, own in settings_of(type(config)).items() if not own.is_hidden}
    usual = ("lr", "gamma", "entropy", "frames")
    spaces, threshold = env.spaces, env.reward_threshold
    return {
        "roles": {name: own.role for name, own in declared.items() if own.role in ("handling", "incidental")},
        "defaults": {name: declared[name].default for name in usual if name in declared},
        "without": list(config.without),
        "limits": list(map(str, criterion(config.best_by).limits)),
        "reward_threshold": None if threshold is None else float(threshold),
        "most_entropy": None if spaces.continuous else sum(map(math.log, spaces.choices)),
    }
