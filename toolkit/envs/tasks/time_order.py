"""Whether a table's rows run forwards or backwards in time."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from toolkit.envs.tasks.columns import CLOCKS, Columns, folded, is_date
from toolkit.envs.tasks.dates import SUMMER_TIME, month_or_day_first, spaced_out, year_first
from toolkit.errors import InputError, warn_once

_DATES_TO_JUDGE = 300
_LIKE_A_CLOCK = re.compile(r"date|time|unix|epoch|year|^d?[ts]s?$")
_LEAST_YEAR = 1_900  # a smaller number under such a name may be a duration


def time_step(file: Columns, path: Path) -> int | None:
    """1 if the oldest row is first, -1 if the newest is, and None if the table has no dates."""
    rows = np.unique(np.linspace(0, len(file.lines) - 1, _DATES_TO_JUDGE).astype(int))
    sampled = {name: np.array(file.text(name), object)[rows].tolist() for name in file.names}
    clocks = [name for clock in CLOCKS for name in file.names if folded(name) == clock]
    dated = [name for name, cells in sampled.items() if is_date(cells[0])]
    if [folded(name) for name in clocks if name in dated] == ["date", "time"]:
        day, hour = (name for name in clocks if name in dated)
        sampled[day] = [" ".join(both) for both in zip(sampled[day], sampled[hour], strict=True)]
    for name in clocks or [*dated, *(name for name in file.names if _LIKE_A_CLOCK.search(folded(name)))]:
        cells, turns = sampled[name], []
        for seconds in _readings(cells, is_sure=name in clocks and folded(name) != "time"):
            direction = 1 if seconds[-1] >= seconds[0] else -1
            if not len(wrong := np.flatnonzero(direction * np.diff(seconds) < -SUMMER_TIME)):
                return direction
            turns.append(wrong[0])
        # The time of day goes round, and a date among the other columns may be one of birth.
        is_leading = name in dated and name in (file.names[0], *file.indices)
        if folded(name) == "time" or not (name in clocks or is_leading):
            continue
        if turns:
            first, second = (
                f"line {file.lines[rows[at]]} has {cells[at]!r}" for at in (max(turns), max(turns) + 1)
            )
            raise InputError(
                f"{path} is not in order of time: {first}, and {second}. "
                "Sort it, with a file for each series."
            )
        warn_once(f"the dates in {path.name} are not understood, so its first row is taken as the oldest")
    return None


def _readings(cells: Sequence[str], is_sure: bool) -> Iterator[np.ndarray]:
    """As seconds: of a count, of dates with the month first and with the day first, and of any year first."""
    try:
        counts = np.array(cells, float)
    except ValueError:
        pass
    else:
        if is_sure or counts.min() >= _LEAST_YEAR:
            yield spaced_out(counts.tolist())
        return
    yield from month_or_day_first(cells)
    yield from year_first(cells)
