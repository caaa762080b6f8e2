"""A run's metrics, and how well they say that it is doing."""

import functools
import math
from typing import Any

import numpy as np

from toolkit.config.toml import read_toml
from toolkit.store.folder import RunFolder
from toolkit.store.rows import read_numbers

_LEAST_ROWS, _LEAST_EPISODES = 5, 10


class History:
    """A figure that the run lacks is NaN, so that no comparison with it holds."""

    def __init__(self, folder: RunFolder, summary: dict[str, Any]) -> None:
        self.summary, self.settings = summary, read_toml(folder.config)
        self.rows = read_numbers(folder.metrics)
        if any("eval_rating" in row for row in self.rows):  # a game's return against itself says nothing
            self.rows = [{k: v for k, v in row.items() if k != "episode_return"} for row in self.rows]
        self.is_too_short = len(self.rows) < _LEAST_ROWS
        self.frames = self.rows[-1]["frames"] if self.rows else 0
        self.episodes = self.rows[-1].get("episodes", 0) if self.rows else 0
        self.random: dict[str, float] = summary.get("random_play") or {}
        self.evaluates_elsewhere = bool(self.settings.get("eval_env") or self.settings.get("eval_env_kwargs"))

    def values(self, name: str, start: float = 0, end: float = 1) -> np.ndarray:
        """Between two shares of the run's frames."""
        rows = (row for row in self.rows if start * self.frames < row["frames"] <= end * self.frames)
        return np.array([row[name] for row in rows if name in row], float)

    def mean(self, name: str, start: float = 0, end: float = 1) -> float:
        return float(values.mean()) if len(values := self.values(name, start, end)) else math.nan

    def first(self, name: str) -> float:
        return next((row[name] for row in self.rows if name in row), math.nan)

    def last(self, name: str) -> float:
        return next((row[name] for row in reversed(self.rows) if name in row), math.nan)

    def default(self, name: str) -> float:
        return self.summary.get("defaults", {}).get(name, math.nan)

    def takes(self, name: str) -> bool:
        return name in self.settings and name not in self.summary.get("without", ())

    @property
    def goal(self) -> float:
        goals = (self.settings.get("stop_at"), self.summary.get("reward_threshold"))
        return next((goal for goal in goals if goal is not None), math.nan)

    def late(self, name: str) -> float:
        """Over the last fifth, or else in the last row that has it."""
        return self.last(name) if math.isnan(mean := self.mean(name, 0.8)) else mean

    @functools.cached_property
    def late_return(self) -> float:
        return self.late("episode_return")

    @property
    def score(self) -> float:
        """The better of the last evaluation and the late training episodes."""
        late = math.nan if self.evaluates_elsewhere else self.late_return
        return float(np.fmax(self.last("eval_return"), late))

    @property
    def baseline(self) -> float:
        return self.random.get("return_mean", self.first("episode_return"))

    @functools.cached_property
    def is_like_random(self) -> bool:
        """Neither training nor evaluation is ahead by two standard errors."""
        if self.summary["status"] == "solved" or self.score >= self.goal:
            return False
        if not self.random:
            early = self.values("episode_return", 0, 0.5)
            can_tell = (
                len(early) > 2 and self.episodes >= _LEAST_EPISODES and not self.settings.get("init_from")
            )
            return can_tell and bool(self.score <= self.baseline + 2 * early.std())
        error = self.random["return_std"] / math.sqrt(self.random["episodes"])
        own_error = self.last("eval_return_std") / math.sqrt(self.settings.get("eval_episodes", 1))
        late_error = math.hypot(error, self.random["return_std"] / math.sqrt(max(1, self.episodes / 5)))
        trains_better = not self.evaluates_elsewhere and self.late_return > self.baseline + 2 * late_error
        return not trains_better and self.last("eval_return") <= self.baseline + 2 * math.hypot(
            error, own_error
        )

    @functools.cached_property
    def has_risen(self) -> bool:
        """Whether the training return of the last third is clearly above that of the third before."""
        before, last = self.values("episode_return", 1 / 3, 2 / 3), self.values("episode_return", 2 / 3)
        if min(len(before), len(last)) < 2:
            return False
        return bool(
            last.mean() - before.mean() > 1.5 * np.diff([*before, *last]).std() / math.sqrt(len(last))
        )

    @functools.cached_property
    def is_struggling(self) -> bool:
        """Whether anything shows that it could do much better. Many a symptom is harmless otherwise."""
        gain = self.score - self.baseline
        tenths = [self.mean("episode_return", n / 10, (n + 1) / 10) for n in range(10)]
        peak = math.nan if self.evaluates_elsewhere else np.fmax.reduce(tenths)
        has_fallen = gain < (peak - self.baseline) / 2
        is_far_from_goal = gain < (self.goal - self.baseline) / 2
        lucky = self.random.get("return_most", math.nan) if self.random.get("episodes", 0) >= 5 else math.nan
        was_outdone = lucky > self.score + 4 * self.last("eval_return_std")
        return bool(self.is_like_random or has_fallen or is_far_from_goal or was_outdone)
