"""How many threads the kernels use. No result depends on it, so a clock may decide."""

import time
from collections.abc import Iterator

_TRIAL_SECONDS, _TRIAL_CALLS = 0.02, 2
_FIRST_SPELL, _LONGEST_SPELL = 10, 100  # in trials
# More threads are kept if they take at most this share of the time. Between short calls they spin. A trial of
# long calls may fall in a moment when workers had the cores, and then shows no gain.
_SHORT_CALL, _WORTHWHILE_IF_SHORT, _WORTHWHILE_IF_LONG = 0.02, 0.9, 1.2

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
        length = _FIRST_SPELL  # a run's first calls are slow, and may mislead
        while True:
            while (most := min(self._useful, _allowed)) == 1:
                yield 1, 1
            best, least_seconds = 1, float("inf")
            for threads in [*(2**power for power in range((most - 1).bit_length())), most]:
                yield threads, 1
                seconds = self._seconds / self._calls
                share = _WORTHWHILE_IF_SHORT if seconds < _SHORT_CALL else _WORTHWHILE_IF_LONG
                if seconds < share * least_seconds:
                    best, least_seconds = threads, min(seconds, least_seconds)
            yield best, length
            length = min(2 * length, _LONGEST_SPELL)
