"""One number for a run: `--score`."""

import re
import statistics

import numpy as np

from toolkit.errors import InputError
from toolkit.experiments.comparing.runs import StoredRun


class Scoring:
    """`last`, `last5` and so on read evaluations. `area` reads the curve of `metric` over `axis`."""

    def __init__(self, rule: str, metric: str, axis: str) -> None:
        if not (match := re.fullmatch(r"area|last[ :=-]?([1-9]\d{0,5})?", str(rule).strip().lower())):
            raise InputError(f"--score must be last, area, or last5 with any count, not {rule!r}.")
        self._count = None if match[0] == "area" else int(match[1] or 1)
        self._metric, self._axis = metric, axis
        self.is_a_return = self._count is not None or metric in ("episode_return", "eval_return")

    def __str__(self) -> str:
        if self._count is None:
            return f"the mean height of its {self._metric} over {self._axis.replace('wall_s', 'wall time')}"
        evaluations = "final evaluation" if self._count == 1 else f"last {self._count} evaluations"
        return f"the mean return of its {evaluations}"

    def of(self, run: StoredRun) -> float | None:
        if self._count is not None:
            return statistics.fmean(run.evaluations[-self._count :]) if run.evaluations else None
        points = [(row[self._axis], row[self._metric]) for row in run.rows if self._metric in row]
        if not points:
            return None
        places, heights = np.array(points).T
        if places[0] == places[-1]:
            return float(heights.mean())
        return float(np.diff(places) @ (heights[1:] + heights[:-1]) / 2 / (places[-1] - places[0]))

    def lacks_evaluations(self, run: StoredRun) -> bool:
        return 0 < len(run.evaluations) < (self._count or 0)
