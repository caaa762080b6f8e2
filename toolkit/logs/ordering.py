"""The order in time of a table's rows, within each episode."""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from dateutil import parser

from toolkit.envs.tasks.columns import CLOCKS, Columns, folded, is_date
from toolkit.errors import InputError

_SUMMER_TIME = 3_600  # seconds that a clock may go back
_START = datetime.datetime(2000, 1, 1)
_HOUR, _DAY_AND_MONTH = re.compile(r"\d+:\d\d"), re.compile(r"(\d\d?)[-/. ]+\d\d?\D")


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
                slack = _SUMMER_TIME if np.mean(direction * own < 0) < 0.01 else 0
                if (direction * own >= -slack).all():
                    return direction * np.arange(len(rows))
        first, *others = (np.lexsort((seconds, episodes)) for seconds in readings)
        if not all(np.array_equal(first, own) for own in others):
            raise InputError(
                f"its rows are not in the order of {name!r}, which may have the day or the month first. "
                "Sort them, or write the year first."
            )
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
                    yield (
                        name,
                        [2 * _SUMMER_TIME * np.unique(file.table([name])[:, 0], return_inverse=True)[1]],
                    )
            continue
        parts = [name, *hours[:1]] if ":" not in firsts[name] else [name]
        cells = list(map(" ".join, zip(*map(file.text, parts), strict=True)))
        different, places = np.unique(cells, return_inverse=True)
        if not (readings := [own[places] for own in _as_seconds(different.tolist())]):
            raise InputError(
                f"the dates in {name!r} are not all understood. Write them as 2024-01-31, or name a column "
                "that orders the rows with --columns step=NAME."
            )
        yield name, readings


def _as_seconds(cells: list[str]) -> Iterator[np.ndarray]:
    if all(re.match(r"\d{4}\D", cell) for cell in cells):
        fields = [tuple(map(int, re.findall(r"\d+", cell)[:6])) for cell in cells]
        ranks = {own: rank for rank, own in enumerate(sorted(set(fields)))}
        yield np.array([2 * _SUMMER_TIME * ranks[own] for own in fields])
        return
    for is_day_first in (False, True):
        with suppress(ValueError, OverflowError):
            yield np.array([_seconds(cell, is_day_first) for cell in cells])


def _seconds(cell: str, is_day_first: bool) -> float:
    date = parser.parse(cell, default=_START, dayfirst=is_day_first, ignoretz=True)
    # dateutil would swap the two wherever the first cannot be a month.
    if (found := _DAY_AND_MONTH.match(cell)) and int(found[1]) != (date.day if is_day_first else date.month):
        raise ValueError(cell)
    return (date - _START).total_seconds()
