"""Saving a run: its checkpoints and its summary, also after a failure."""

import time
from contextlib import suppress
from typing import Any

from toolkit.errors import CannotWrite, notice
from toolkit.run.hardware import describe_machine
from toolkit.run.state import RunState
from toolkit.store.checkpoint import Checkpoint
from toolkit.store.folder import RunFolder

# A failure in the middle of an update falls back to a copy of the state that is about this old at most.
_SECONDS_BETWEEN_COPIES = 1.0


class Saver:
    """It keeps a copy of the last good state, and saves that."""

    def __init__(self, folder: RunFolder, state: RunState, facts: dict[str, Any]) -> None:
        """`facts` go in every summary."""
        self._folder, self._state = folder, state
        self._facts = facts | describe_machine(state.model.device)  # now, as a failed card cannot be asked
        self.copy_state()

    def copy_state(self) -> None:
        self._last_good: Checkpoint = self._state.capture()
        self._with_bulky = self._state.bulky_as_of_now()
        self._copied_at = time.perf_counter()

    def copy_state_if_old(self) -> None:
        if time.perf_counter() - self._copied_at > _SECONDS_BETWEEN_COPIES:
            self.copy_state()

    def save(self) -> None:
        self.copy_state()
        self._folder.save(self._with_bulky(self._last_good, self._folder.pages))

    def save_last(self, error: BaseException | None, is_between_updates: bool) -> None:
        """After an `error`, or after a signal if there is none."""
        if is_between_updates:
            with suppress(Exception):  # a NaN, or a card that no longer answers: the earlier copy stands
                self.copy_state()
        details: dict[str, Any] = {"error": f"{type(error).__name__}: {error}"} if error else {}
        try:
            self._folder.save(self._whole_or_without_memory())
        except CannotWrite as save_error:
            if not isinstance(error, CannotWrite):
                notice(f"warning: {save_error} Earlier checkpoints are intact.")
            details["frames"] = max([0, *(int(file.stem) for file in self._folder.checkpoints())])
        else:
            notice(
                f"Saved at {self._last_good['frames']:,} frames in {self._folder.path}. It can be resumed."
            )
        with suppress(CannotWrite):
            self.write_summary("failed" if error else "interrupted", **details)

    def write_summary(self, status: str, **details: Any) -> None:
        summary: dict[str, Any] = {"status": status, "evaluation": None}
        for name in ("frames", "wall_s", "epochs", "recipe", "best_return"):
            summary[name] = self._last_good[name]
        if self._facts["limits"]:
            summary["kept_limits"] = summary["best_return"] is not None
        parts = self._state.tracked.values()
        summary["compiled"] = any(getattr(part, "compiled", False) is True for part in parts)
        own = {"random_play": self._state.random_play, "starts": self._state.starts}
        self._folder.write_summary(summary | details | own | self._facts)

    def _whole_or_without_memory(self) -> Checkpoint:
        try:
            return self._with_bulky(self._last_good, self._folder.pages)
        except Exception as lost:
            if self._folder.checkpoints():  # a resume would take this one, and so lose the memory
                raise CannotWrite(f"The replay memory cannot be saved: {str(lost).rstrip('.')}.") from lost
            notice(f"warning: the replay memory cannot be kept ({lost}), so the run is saved without.")
            return self._last_good
