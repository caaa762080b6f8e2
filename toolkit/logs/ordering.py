"""The order in time of a table's rows, within each episode."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from toolkit.envs.tasks.columns import CLOCKS, Columns, folded, is_date
from toolkit.envs.tasks.dates import SUMMER_TIME, month_or_day_first, spaced_out, year_first
from toolkit.errors import InputError, warn_once

_HOUR = re.compile(r"\d+:\d\d")


def times_of(file: Columns, episodes: np.ndarray, chosen: list[str]) -> np.ndarray:
    """Numbers by which to sort. `chosen` is the column of steps, if there is one."""
    if chosen and not is_date(file.text(chosen[0])[0]):
        return file.table(chosen)[:, 0]
    rows = np.argsort(episodes, kind="stable")
    is_within = np.diff(episodes[rows]) == 0
    for name, readings in _clocks(file, chosen):
        rises = [np.diff(seconds[rows])[is_within] for seconds in readings]
        if not any(own.any() for own in rises):  # such as a date of birth
            continue
        for direction in (1, -1):
            for own in rises:
                slack = SUMMER_TIME if np.mean(direction * own < 0) < 0.01 else 0
                if (direction * own >= -slack).all():
                    return direction * np.arange(len(rows))
        first, *others = (np.lexsort((seconds, episodes)) for seconds in readings)
        if not all(np.array_equal(first, own) for own in others):
            raise InputError(
                f"its rows are not in the order of {name!r}, which may have the day or the month first. "
                "Sort them, or write the year first."
            )
        warn_once(f"each episode is sorted by {name!r}; --columns step=NAME names another")
        return readings[0]
    return np.arange(len(rows))


def _clocks(file: Columns, chosen: list[str]) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each column that may tell the time, likeliest first, with its possible readings."""
    firsts = {name: file.text(name)[0] for name in file.names}
    hours = [name for name, cell in firsts.items() if _HOUR.match(cell)]  # alone, they go round
    named = [name for clock in CLOCKS for name in file.names if folded(name) == clock]
    dated = [name for name, cell in firsts.items() if is_date(cell)]
    for name in chosen or [name for name in dict.fromkeys([*named, *dated]) if name not in hours]:
        if name not in dated:
            with suppress(InputError):
                if folded(name) != "time":  # that may be a duration
                    yield name, [spaced_out(file.table([name])[:, 0].tolist())]
            continue
        parts = [name, *hours[:1]] if ":" not in firsts[name] else [name]
        cells = list(map(" ".join, zip(*map(file.text, parts), strict=True)))
        different, places = np.unique(cells, return_inverse=True)
        found = [*year_first(different.tolist())] or month_or_day_first(different.tolist())
        if not (readings := [own[places] for own in found]):
            raise InputError(
                f"the dates in {name!r} are not all understood. Write them as 2024-01-31, or name a column "
                "that orders the rows with --columns step=NAME."
            )
        yield name, readings
