"""A native Gymnasium vector env, stepped as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from toolkit.envs.adapters.single import info_of
from toolkit.envs.batch import EnvBatch, Step
from toolkit.envs.scores import TASK_REWARD
from toolkit.envs.source import EnvSource
from toolkit.spaces import MASK, Arrays


def make_batch(
    source: EnvSource, seeds: Sequence[int], first_index: int = 0, made_with: Sequence[int] = ()
) -> EnvBatch:
    return (VectorBatch if source.steps_as_one else EnvBatch)(source, seeds, first_index, made_with)


class VectorBatch(EnvBatch):
    """Works under all three autoreset modes.

    Under next-step autoreset an env spends one step on resetting while the others move. That step is marked
    as not `played`, and as an end, so no loss, statistic or advantage reads it.
    """

    def _open(self, source: EnvSource, seeds: Sequence[int], made_with: Sequence[int]) -> None:
        self._vector = source.make_vector(self.size, seeds[0])
        self._envs, self._mode = [self._vector], self._vector.mode
        self.reset(dict(enumerate(seeds)))

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        """All the envs start anew if any has a seed. Otherwise they have seen to it themselves."""
        if (seed := next(iter(seeds.values()), None)) is not None:
            self.observations = self._arrays(*self._vector.reset(seed=seed))
            self._resetting, self.is_init = np.zeros(self.size, bool), np.ones(self.size, bool)
            self._returns, self.lengths = [0.0] * self.size, [0] * self.size
            self._require_usable(self.observations, self.is_init)

    def step(self, actions: np.ndarray, rows: Sequence[int] | None = None, reset: bool = True) -> Step:
        raw, rewards, terminated, truncated, infos = self._vector.step(self.spaces.vector_actions(actions))
        played, now = ~self._resetting, self._arrays(raw, infos)
        ended, rewards = (terminated | truncated) & played, np.where(played, rewards, 0)
        self._returns = (self._returns + np.where(played, infos.pop(TASK_REWARD, rewards), 0)).tolist()
        self.lengths = (self.lengths + played).tolist()
        final = {key: array.copy() for key, array in now.items()} if ended.any() else now
        numbers = self._numbers.blank(self.size)
        if numbers or self._figures.summed:
            for row in np.flatnonzero(played).tolist():
                info = info_of(infos, row)
                if ended[row]:
                    info = info.get("final_info") or info
                self._figures.add(row, info)
                self._numbers.write(info, numbers, row, ended[row])
        for row in np.flatnonzero(ended).tolist():
            info = info_of(infos, row)
            if self._mode is AutoresetMode.SAME_STEP:
                self.spaces.write_observation(info["final_obs"], final, row)
                if MASK in final:
                    final[MASK][row] = True  # the one that came is the next episode's
            self._episodes.append(self.episode(row, info.get("final_info") or info))
        self._require_usable({**numbers, "reward": rewards, **final}, ~ended)
        for row in np.flatnonzero(ended).tolist():
            self._returns[row], self.lengths[row] = 0.0, 0
            self._figures.reset(row)
        if self._mode is AutoresetMode.DISABLED and ended.any():
            fresh = self._arrays(*self._vector.reset(options={"reset_mask": ended}))
            for key, array in now.items():
                array[ended] = fresh[key][ended]
        step = Step(final, rewards.astype(np.float32), terminated | ~played, truncated & played, info=numbers)
        self.observations, self.is_init = now, ended
        if self._mode is AutoresetMode.NEXT_STEP:
            self.is_init, self._resetting = ~played, ended
            step = step._replace(played=played)
        if self.is_init.any():
            self._require_usable(now, self.is_init)
        return step

    def _arrays(self, observations: Any, infos: Mapping[str, Any]) -> Arrays:
        arrays = {
            leaf.key: leaf.read(observations, self.size).astype(leaf.dtype) for leaf in self.spaces.leaves
        }
        if self.spaces.masked:
            holder = observations if self.spaces.mask_in_observation else infos
            arrays[MASK] = np.array(holder[MASK], bool).reshape(self.size, -1)
        return arrays
