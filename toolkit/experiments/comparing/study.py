"""Methods across tasks, on normalised scores."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.experiments.comparing import strata
from toolkit.experiments.comparing.estimates import MOST_POINTS, Point, series_of
from toolkit.experiments.comparing.runs import StoredRun
from toolkit.experiments.comparing.scales import Scale

Scored = Mapping[str, Mapping[str, Mapping[StoredRun, float]]]
"""By method and by task, the score of each run that counts."""
MOST_FOR_ALL_PAIRS = 30


class Study:
    """It has the methods that were run on all of its `tasks`."""

    def __init__(self, scored: Scored, scales: Mapping[str, Scale], warnings: list[str]) -> None:
        self.tasks = [task for task, scale in scales.items() if scale.high > scale.low]
        for task in (task for task in scales if task not in self.tasks):
            warnings.append(
                f"{task} is left out of the aggregate, because no run beats {scales[task].low_from} there. "
                "Give its range with --normalize-by."
            )
        if not any(own.keys() >= set(self.tasks) for own in scored.values()):
            self.tasks = [task for task in self.tasks if all(task in own for own in scored.values())]
            common = f"has only {'; '.join(self.tasks)}" if self.tasks else "is empty"
            warnings.append(f"No method has all the tasks, so the aggregate {common}.")
        self._scales = scales
        self._scored = {
            name: own for name, own in scored.items() if self.tasks and own.keys() >= set(self.tasks)
        }
        for method in (name for name in scored if self.tasks and name not in self._scored):
            missing = "; ".join(task for task in self.tasks if task not in scored[method])
            warnings.append(f"{method} is left out of the aggregate, because it has no score on {missing}.")
        self._strata = {
            method: [scales[task].of(list(own[task].values())) for task in self.tasks]
            for method, own in self._scored.items()
        }
        self.methods = list(self._strata)

    def aggregate(self) -> list[dict[str, Any]]:
        """The best first."""
        rows = []
        for method, scores in self._strata.items():
            row: dict[str, Any] = {"method": method, "tasks": len(scores), "runs": sum(map(len, scores))}
            for name, statistic in strata.STATISTICS.items():
                row |= zip(
                    (name, f"{name}_low", f"{name}_high"), strata.estimate(statistic, scores), strict=True
                )
            rows.append(row)
        return sorted(rows, key=lambda row: -row["iqm"])

    def improvements(self, ranked: Sequence[str]) -> list[dict[str, Any]]:
        rows = []
        for first, second in pairs_of(ranked):
            chance, low, high = strata.improvement(self._strata[first], self._strata[second])
            rows.append(
                {"first": first, "second": second, "probability": chance, "ci_low": low, "ci_high": high}
            )
        return rows

    def profiles(self) -> dict[str, list[Point]]:
        every = np.concatenate([own for scores in self._strata.values() for own in scores])
        levels = np.linspace(min(0, every.min()), max(1, every.max()), 101).tolist()
        return {
            method: [
                Point(level, share, sum(map(len, scores)))
                for level, share in zip(levels, strata.profile(scores, levels), strict=True)
            ]
            for method, scores in self._strata.items()
        }

    def curve(self, method: str, axis: str, metric: str) -> list[Point]:
        """A run that has ended keeps its last value, or the tasks would change along the curve."""
        series = {
            task: [own for run in self._scored[method][task] if (own := series_of(run.rows, axis, metric))]
            for task in self.tasks
        }
        if not all(series.values()):
            return []
        start = max(xs[0] for own in series.values() for xs, _ in own)
        ends = np.array([run.rows[-1][axis] for task in self.tasks for run in self._scored[method][task]])
        points = []
        for place in np.unique(np.linspace(start, ends.max(), MOST_POINTS)).tolist():
            values = [
                self._scales[t].of([np.interp(place, *one) for one in own]) for t, own in series.items()
            ]
            points.append(
                Point(place, strata.estimate(strata.interquartile_mean, values), int(sum(ends >= place)))
            )
        return points


def pairs_of(ranked: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Of very many, only the best with each other one, because pairs grow by the square."""
    if len(ranked) > MOST_FOR_ALL_PAIRS:
        return [(ranked[0], other) for other in ranked[1:]]
    return list(itertools.combinations(ranked, 2))
