"""Several envs stepped as one, in NumPy."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.envs.source import EnvSource
from toolkit.spaces import Arrays

Episode = dict[str, float]


class Step(NamedTuple):
    """What followed one action in each env. After an episode's end, `observations` is its final one."""

    observations: Arrays
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class EnvBatch:
    """Steps envs in turn, and resets each in the step that ends its episode.

    Gymnasium's `SyncVectorEnv` cannot leave some envs out of a step or say which env failed, and merging
    its `info` dicts costs as much as a small env's step.
    """

    def __init__(self, source: EnvSource, seeds: Sequence[int], first_index: int = 0) -> None:
        self.spaces = source.spaces
        self.size = len(seeds)
        self.first_index = first_index
        self._envs = [source.make() for _ in seeds]
        self._returns = [0.0] * self.size
        self._lengths = [0] * self.size
        self._episodes: list[Episode] = []
        self.observations = self.spaces.empty_observations(self.size)
        self.is_init = np.ones(self.size, bool)
        self.reset(dict(enumerate(seeds)))

    def reset(self, seeds: dict[int, int | None]) -> None:
        """Start a new episode in each of the rows that `seeds` names."""
        self.observations = {key: array.copy() for key, array in self.observations.items()}
        self.is_init = self.is_init.copy()
        for row, seed in seeds.items():
            try:
                observation, _ = self._envs[row].reset(seed=seed)
                if seed is not None:
                    self.spaces.check_observation(observation)
                self.spaces.write_observation(observation, self.observations, row)
            except Exception as error:
                error.add_note(f"Raised by env {self.first_index + row} in reset().")
                raise
            self._returns[row], self._lengths[row], self.is_init[row] = 0.0, 0, True
        self._require_finite(self.observations)

    def step(self, actions: np.ndarray, rows: Sequence[int] | None = None, reset: bool = True) -> Step:
        """Step all envs, or only `rows`. `self.observations` is then what the next actions answer."""
        env_actions = self.spaces.env_actions(actions)
        observations = self.spaces.empty_observations(self.size)
        rewards = np.zeros(self.size, np.float32)
        terminated, truncated = np.zeros((2, self.size), bool)
        ended: dict[int, int | None] = {}
        write, returns, lengths = self.spaces.write_observation, self._returns, self._lengths
        for row in range(self.size) if rows is None else rows:
            lengths[row] += 1
            try:
                observation, reward, is_terminal, is_cut, info = self._envs[row].step(env_actions[row])
                write(observation, observations, row)
                rewards[row] = reward = float(reward)
            except Exception as error:
                error.add_note(
                    f"Raised by env {self.first_index + row} at step {lengths[row]} of an episode."
                )
                raise
            returns[row] += reward
            if is_terminal or is_cut:
                terminated[row], truncated[row], ended[row] = is_terminal, is_cut, None
                self._episodes.append(self.episode(row, info))
        self._require_finite({"reward": rewards, **observations})
        self.observations, self.is_init = observations, np.zeros(self.size, bool)
        if ended and reset:
            self.reset(ended)
        return Step(observations, rewards, terminated, truncated)

    def episode(self, row: int, info: dict[str, Any]) -> Episode:
        """A row's episode so far, with the numbers in its last `info`."""
        numeric = {str(k): float(v) for k, v in info.items() if isinstance(v, numbers.Real | np.bool_)}
        return numeric | {"return": self._returns[row], "length": self._lengths[row]}

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call, in order."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def unwrapped(self) -> list[Any]:
        return [env.unwrapped for env in self._envs]

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _require_finite(self, arrays: Arrays) -> None:
        for key, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                row = int(np.argwhere(~np.isfinite(array))[0, 0])
                raise FloatingPointError(
                    f"Env {self.first_index + row} gave a NaN or infinite {key} "
                    f"at step {self._lengths[row]} of an episode."
                )
