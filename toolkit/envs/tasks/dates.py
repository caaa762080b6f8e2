"""A table's dates as seconds, by which rows can be ordered."""

import datetime
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from dateutil import parser

SUMMER_TIME = 3_600  # seconds that a clock may go back
_START = datetime.datetime(2000, 1, 1)
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/. ]+\d\d?\D")


def month_or_day_first(cells: Sequence[str]) -> Iterator[np.ndarray]:
    """Each of those two readings that fits every cell."""
    for is_day_first in (False, True):
        with suppress(ValueError, OverflowError):
            yield np.array([_seconds(cell, is_day_first) for cell in cells])


def year_first(cells: Sequence[str]) -> Iterator[np.ndarray]:
    """That reading, if it fits. Quarters and the like keep only their order."""
    if not all(re.match(r"\d{4}\D", cell) for cell in cells):
        return
    # The first is fifty times as fast.
    for read in (datetime.datetime.fromisoformat, functools.partial(parser.parse, default=_START)):
        with suppress(ValueError, OverflowError):
            yield np.array([(read(cell).replace(tzinfo=None) - _START).total_seconds() for cell in cells])
            return
    yield spaced_out([tuple(map(int, re.findall(r"\d+", cell)[:6])) for cell in cells])


def spaced_out(keys: Sequence) -> np.ndarray:
    """Seconds in the order of `keys`, so far apart that no step back passes for summer time."""
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return np.array([2 * SUMMER_TIME * places[key] for key in keys])


def _seconds(cell: str, is_day_first: bool) -> float:
    date = parser.parse(cell, default=_START, dayfirst=is_day_first, ignoretz=True)
    # dateutil would swap the two wherever the first cannot be a month.
    if (found := _DAY_AND_MONTH.match(cell)) and int(found[1]) != (date.day if is_day_first else date.month):
        raise ValueError(cell)
    return (date - _START).total_seconds()
