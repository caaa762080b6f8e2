"""From drawn steps to all that a loss reads of them: n-step returns, hindsight goals, and what was added."""

from typing import Any

import numpy as np

from toolkit.config.bases import OffPolicyConfig
from toolkit.learn.replay.gathering import Rows
from toolkit.learn.replay.hindsight import Hindsight
from toolkit.learn.replay.log import BACK, Log
from toolkit.learn.replay.steps import REWARD, TERMINATED, TRUNCATED, Steps, after
from toolkit.spaces.layout import ACHIEVED, DESIRED

_FARTHEST_GOAL = 1_000  # steps

Sample = dict[Any, np.ndarray | Rows]


class Transitions:
    def __init__(
        self,
        log: Log,
        steps: Steps,
        config: OffPolicyConfig,
        hindsight: Hindsight | None,
        reward_clip: float | None,
    ) -> None:
        self._log, self._steps, self._config = log, steps, config
        self._hindsight, self._reward_clip = hindsight, reward_clip

    def starting_at(self, first: np.ndarray, generator: np.random.Generator) -> Sample:
        config, log = self._config, self._log
        trail, lengths = log.trail(first, config.n_step)
        rewards, ends = (log.read(key, trail)[..., 0] for key in (REWARD, TERMINATED))
        now = self._steps.observations(first - log.read(BACK, first))
        if self._hindsight:
            goals = log.read(*now[DESIRED])
            changed = self._relabel(self._hindsight, generator, trail, goals, rewards, ends)
        if self._reward_clip is not None:
            rewards = rewards.clip(-self._reward_clip, self._reward_clip)
        ages = np.arange(len(trail))[:, None]
        has_not_terminated = ends.cumsum(0) == ends  # before that step
        lengths = ((ages < lengths) & has_not_terminated).sum(0)
        where = (lengths - 1, np.arange(len(first)))
        last = trail[where]

        def discounted_sum(numbers: np.ndarray) -> np.ndarray:
            return (numbers * (ages < lengths) * config.gamma**ages).sum(0, np.float32)[:, None]

        later = self._steps.observations(last)
        columns: Sample = {**now, **{after(key): rows for key, rows in later.items()}}
        if self._hindsight:
            later_goals = log.read(*later[DESIRED])
            later_goals[changed] = goals[changed]
            columns |= {DESIRED: goals, after(DESIRED): later_goals}
        columns |= {key: Rows(key, first) for key in self._steps.actions}
        for key in self._steps.extras(log.columns):
            path = key if isinstance(key, tuple) else (key,)
            if path[:2] == ("next", "info") and path[-1] in config.info_keys:
                columns[key] = discounted_sum(log.read(key, trail)[..., 0])
            else:
                columns[key] = Rows(key, last if path[0] == "next" else first)
        columns[REWARD] = discounted_sum(rewards)
        columns[TERMINATED] = terminated = ends[where][:, None]
        columns["next", "done"] = terminated | log.read(TRUNCATED, last)
        if config.n_step > 1:
            columns["steps_to_next_obs"] = lengths[:, None]
        return columns

    def _relabel(
        self,
        hindsight: Hindsight,
        generator: np.random.Generator,
        trail: np.ndarray,
        goals: np.ndarray,
        rewards: np.ndarray,
        ends: np.ndarray,
    ) -> np.ndarray:
        """Aim some samples, in place, at what their episode achieved then or later. Returns which."""
        changed = np.flatnonzero(generator.random(len(goals)) < self._config.hindsight)
        if len(changed):
            future, lengths = self._log.trail(trail[0, changed], _FARTHEST_GOAL)
            picked = future[generator.integers(lengths), range(len(changed))]
            aimed_at = goals.copy()
            goals[changed] = self._log.read(ACHIEVED, picked)
            rows = np.arange(len(goals)) if hindsight.has_changed else changed
            for age, numbers in enumerate(trail[:, rows]):
                both = self._log.read(ACHIEVED, numbers), goals[rows]
                rewards[age, rows] = hindsight.rewards(*both)
                ends[age, rows] = hindsight.ends(*both, aimed_at[rows], ends[age, rows])
        return changed
