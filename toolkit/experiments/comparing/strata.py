"""Statistics over several tasks, each with its own runs. Every task weighs the same, whatever its seeds."""

from collections.abc import Callable, Sequence

import numpy as np

from toolkit.experiments.comparing.estimates import RESAMPLES, Estimate, chances_of_beating

Strata = Sequence[np.ndarray]
"""For each task, its runs' scores along the last axis."""


def interquartile_mean(strata: Strata) -> np.ndarray:
    """With equal seeds, the mean of all scores less the lowest and highest quarter, rounded down."""
    scores = np.concatenate(strata, -1)
    count = scores.shape[-1]
    weights = np.concatenate([np.full(own.shape[-1], count / len(strata) / own.shape[-1]) for own in strata])
    order = scores.argsort(-1)
    edges = weights[order].cumsum(-1).clip(count // 4, count - count // 4)
    kept = np.diff(edges, prepend=count // 4)
    return (np.take_along_axis(scores, order, -1) * kept).sum(-1) / kept.sum(-1)


def mean(strata: Strata) -> np.ndarray:
    return np.mean([own.mean(-1) for own in strata], 0)


def median(strata: Strata) -> np.ndarray:
    """Of the tasks' means."""
    return np.median([own.mean(-1) for own in strata], 0)


def optimality_gap(strata: Strata) -> np.ndarray:
    """How far scores fall short of 1. One that is past it makes up for no other."""
    return 1 - mean([own.clip(max=1) for own in strata])


STATISTICS = {"iqm": interquartile_mean, "mean": mean, "median": median, "optimality_gap": optimality_gap}


def estimate(statistic: Callable[[Strata], np.ndarray], strata: Strata) -> Estimate:
    return _with_interval(statistic(strata), statistic(_resampled(strata)), strata)


def profile(strata: Strata, levels: Sequence[float]) -> list[Estimate]:
    """For each level, the share of runs that score above it."""
    drawn = _resampled(strata)
    return [
        _with_interval(mean([own > level for own in strata]), mean([own > level for own in drawn]), strata)
        for level in levels
    ]


def improvement(first: Strata, second: Strata) -> Estimate:
    """The chance that a run of `first` beats one of `second`, on a task that is drawn at random."""
    generator = np.random.default_rng(0)
    found = [chances_of_beating(*pair, generator) for pair in zip(first, second, strict=True)]
    value, drawn = (np.mean(own, 0) for own in zip(*found, strict=True))
    return _with_interval(value, drawn, [*first, *second])


def _resampled(strata: Strata) -> Strata:
    generator = np.random.default_rng(0)
    return [np.sort(own)[generator.integers(len(own), size=(RESAMPLES, len(own)))] for own in strata]


def _with_interval(value: np.ndarray, drawn: np.ndarray, strata: Strata) -> Estimate:
    """A task with one run would add no spread, and so make the interval too narrow."""
    if min(map(len, strata)) == 1:
        return Estimate(round(float(value), 12), None, None)
    return Estimate(round(float(value), 12), *map(float, np.quantile(drawn, [0.025, 0.975]).round(6)))
