"""How many threads the kernels use. No result depends on it, so a clock may decide."""

import time
from collections.abc import Iterator

_TRIAL_SECONDS, _TRIAL_CALLS = 0.02, 4
_TRIALS_A_SPELL = 40
_WORTHWHILE = 0.9  # more threads must take at most this share of the time

_allowed = 1


def allow_threads(count: int) -> int:
    """From now on the kernels use at most so many. Returns the number that held before."""
    global _allowed
    before, _allowed = _allowed, count
    return before


class Pace:
    """Tries 1, 2, 4 and more threads in turn, keeps the fastest for a spell, and then tries again.

    So a run gives cores up while other programs need them, and a small network does not take them at all.
    """

    def __init__(self, useful: int) -> None:
        self._useful = useful
        self._plan = self._spells()
        self._begin_spell()

    @property
    def threads(self) -> int:
        return min(self._threads, _allowed)

    def note(self, began: float) -> None:
        """After a call that began then, by `time.perf_counter`."""
        self._seconds += time.perf_counter() - began
        self._calls += 1
        if self._seconds >= self._length * _TRIAL_SECONDS and self._calls >= self._length * _TRIAL_CALLS:
            self._begin_spell()

    def _begin_spell(self) -> None:
        self._threads, self._length = next(self._plan)
        self._seconds, self._calls = 0.0, 0

    def _spells(self) -> Iterator[tuple[int, int]]:
        """Each one's threads, and its length in trials."""
        length = 4
        while True:
            most = min(self._useful, _allowed)
            best, least_seconds = 1, float("inf")
            for threads in [*(2**power for power in range((most - 1).bit_length())), most]:
                yield threads, 1
                if (seconds := self._seconds / self._calls) < _WORTHWHILE * least_seconds:
                    best, least_seconds = threads, seconds
            yield best, length
            length = min(2 * length, _TRIALS_A_SPELL)
