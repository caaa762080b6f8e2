"""Statistics over runs, after Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.collectors import bootstrap_estimate

from toolkit.store.rows import Row

RESAMPLES, MOST_POINTS = 2_000, 60


class Estimate(NamedTuple):
    """With its 95% interval, which one run cannot give."""

    value: float
    low: float | None
    high: float | None


class Point(NamedTuple):
    x: float
    estimate: Estimate
    runs: int


def interquartile_mean(values: Sequence[float]) -> Estimate:
    if len(values) == 1:
        return Estimate(float(values[0]), None, None)
    generator = torch.Generator().manual_seed(0)
    found = bootstrap_estimate(torch.tensor(sorted(values)), num_resamples=RESAMPLES, generator=generator)
    return Estimate(*(float(f"{found[key].item():.7g}") for key in ("estimate", "ci_low", "ci_high")))


def chance_of_beating(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """That a run of `first` scores above a run of `second`. Ties count half.

    TorchRL's `paired_comparison` needs equal groups that pair up, and training runs do not.
    """
    chance, drawn = chances_of_beating(first, second, np.random.default_rng(0))
    if min(len(first), len(second)) == 1:
        return Estimate(chance, None, None)
    return Estimate(chance, *map(float, np.quantile(drawn, [0.025, 0.975]).round(6)))


def chances_of_beating(first: Any, second: Any, generator: np.random.Generator) -> tuple[float, np.ndarray]:
    """The chance, and what it is in each resample of both."""
    wins = (1 + np.sign(np.subtract.outer(sorted(first), sorted(second)))) / 2
    rows, columns = (generator.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in wins.shape)
    return float(wins.mean()), ((rows @ wins) * columns).sum(1)


def curve(runs: Sequence[Sequence[Row]], x: str, y: str) -> list[Point]:
    """At each point, the interquartile mean of the runs that got that far. No run is extended."""
    series = [own for rows in runs if (own := series_of(rows, x, y))]
    if not series:
        return []
    first, ends = max(xs[0] for xs, _ in series), [xs[-1] for xs, _ in series]
    count = min(MOST_POINTS, max(len(xs) for xs, _ in series))
    grid = np.unique([*np.linspace(min(first, *ends), max(ends), count), min(ends)])
    points = []
    for place in grid.tolist():
        values = [float(np.interp(place, xs, ys)) for xs, ys in series if xs[0] <= place <= xs[-1]]
        if values:
            points.append(Point(place, interquartile_mean(values), len(values)))
    return points


def series_of(rows: Sequence[Row], x: str, y: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Means of neighbouring rows, each placed at the last of them."""
    if not (points := [(row[x], row[y]) for row in rows if y in row]):
        return None
    parts = np.array_split(np.array(points), min(len(points), MOST_POINTS))
    return np.array([part[-1, 0] for part in parts]), np.array([part[:, 1].mean() for part in parts])
