"""Means over the batches since the last row of metrics, and over the recent episodes."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from toolkit.envs.batch import Episode
from toolkit.store.rows import Row

ENOUGH_EPISODES = 20  # to call a run solved; fewer may be luck


class Metrics:
    def __init__(self) -> None:
        self._pending: dict[str, list[float]] = {}
        self._episodes = 0
        self.running_return: float | None = None
        self.recent_return: float | None = None  # as on the progress line
        self.steady_return: float | None = None  # the same, but over enough episodes
        self._latest: list[Episode] = []  # the last batch's, and enough before them

    @property
    def has_enough_episodes(self) -> bool:
        return self._episodes >= ENOUGH_EPISODES

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if math.isfinite(number := float(value)):  # JSON has no NaN
                entry = self._pending.setdefault(name, [0.0, 0])
                entry[0] += number
                entry[1] += 1

    def add_episodes(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self.add({f"episode_{name}": value for name, value in episode.items()})
        if episodes:
            self._episodes += len(episodes)
            self._latest = [*self._latest, *episodes][-max(ENOUGH_EPISODES, len(episodes)) :]
            mean = sum(episode["return"] for episode in episodes) / len(episodes)
            previous = mean if self.running_return is None else self.running_return
            self.running_return = 0.95 * previous + 0.05 * mean

    def recent_figures(self) -> dict[str, float]:
        values: dict[str, list[float]] = {}
        for episode in self._latest:
            for name, value in episode.items():
                values.setdefault(name, []).append(value)
        return {name: sum(own) / len(own) for name, own in values.items()}

    def refresh_recent(self) -> None:
        """For when a row is about to be written."""
        if entry := self._pending.get("episode_return"):
            self.recent_return = entry[0] / entry[1]
            if entry[1] >= ENOUGH_EPISODES:
                self.steady_return = self.recent_return
            elif len(self._latest) >= ENOUGH_EPISODES:
                self.steady_return = self.recent_figures()["return"]

    def take_means(self) -> Row:
        """The means of all that was added since the last call."""
        means = {name: total / count for name, (total, count) in self._pending.items()}
        if self.running_return is not None:
            means["running_return"] = self.running_return
        self._pending = {}
        return {"episodes": self._episodes} | {name: float(f"{mean:.7g}") for name, mean in means.items()}

    def state_dict(self) -> dict[str, Any]:
        pending, latest = copy.deepcopy(self._pending), list(self._latest)
        returns = {"running_return": self.running_return, "recent_return": self.recent_return}
        returns |= {"steady_return": self.steady_return}
        return {"latest": latest, "pending": pending, "episodes": self._episodes} | returns

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending, self._episodes = state["pending"], state["episodes"]
        self.running_return, self.recent_return = state["running_return"], state["recent_return"]
        self.steady_return, self._latest = state["steady_return"], state["latest"]
