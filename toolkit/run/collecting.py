"""A run's collector over its life: started, started anew after a failure or a pause, and closed."""

from typing import Any

from toolkit.collect import Collected, Collector
from toolkit.collect.positions import Positions
from toolkit.errors import InputError, WorkerFailed, notice


class Collecting:
    """If the env `is_exclusive`, it may be open only once, and so is closed while an evaluation has it."""

    def __init__(self, is_exclusive: bool, restarts: int) -> None:
        self.collector: Collector | None = None
        self.has_started = False
        self._is_exclusive, self._restarts_left = is_exclusive, restarts
        self._is_open = self._has_ended_episode = False
        self._replays = True

    def collect(self, frames: int, positions: Positions) -> Collected:
        assert self.collector is not None
        is_put_back = not self._is_open and self._replays and bool(positions)
        if not self._is_open:
            self._is_open = True
            self.collector.start(frames, positions if self._replays else None)
            self.has_started = True
        collected = self._despite_failures(self.collector, frames)
        if is_put_back and not collected.restored:
            self._replays = False  # it may be a robot, which should not be made to try again
        self._has_ended_episode = bool(collected.episodes)
        return collected

    def set_env(self, values: dict[str, Any]) -> None:
        """Envs that are made later get them from their source."""
        if values and self._is_open:
            if (change := getattr(self.collector, "set_env", None)) is None:
                raise InputError(f"{type(self.collector).__name__} has no envs that set_env can reach.")
            change(values)

    def can_pause(self) -> bool:
        """Closing may cost the episode that is under way, so it is done just after one has ended."""
        return not (self._is_exclusive and self._is_open) or self._has_ended_episode

    def pause(self) -> None:
        if self._is_exclusive:
            self.close()

    def close(self) -> None:
        if self.collector is not None and self._is_open:
            self._is_open = False
            self.collector.close()

    def _despite_failures(self, collector: Collector, frames: int) -> Collected:
        restarted: dict[str, float] = {}
        while True:
            try:
                collected = collector.collect()
                return collected._replace(metrics=collected.metrics | restarted) if restarted else collected
            except WorkerFailed as failure:
                if not self._restarts_left:
                    raise
                self._restarts_left -= 1
                notice(
                    f"warning: {failure}\nStarting the workers anew ({self._restarts_left} restarts left)."
                )
                restarted = {"worker_restarted": 1}
                collector.close()
                collector.start(frames)
