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
            self._returns, self.lengths = np.zeros(self.size), np.zeros(self.size, int)
            self._require_usable(self.observations, self.is_init)

    def step(self, actions: np.ndarray, rows: Sequence[int] | None = None, reset: bool = True) -> Step:
        raw, rewards, terminated, truncated, infos = self._vector.step(self.spaces.vector_actions(actions))
        now, paid, played = self._arrays(raw, infos), infos.pop(TASK_REWARD, rewards), None
        if self._mode is AutoresetMode.NEXT_STEP:
            played = ~self._resetting
            rewards, paid = np.where(played, rewards, 0), np.where(played, paid, 0)
            ended = self._resetting = (terminated | truncated) & played
            terminated, truncated = terminated | ~played, truncated & played
        else:
            ended, terminated, truncated = terminated | truncated, terminated.copy(), truncated.copy()
        self._returns += paid
        self.lengths += 1 if played is None else played
        numbers, ended_rows = self._numbers_in(infos, ended, played), ended.nonzero()[0].tolist()
        final = self._end_episodes(ended_rows, now, infos) if ended_rows else now
        self._require_usable({**numbers, "reward": rewards, **final}, ~ended)
        if ended_rows:
            self._begin_episodes(ended, now)
        self.observations, self.is_init = now, ended if played is None else ~played
        if np.count_nonzero(self.is_init):
            self._require_usable(now, self.is_init)
        return Step(final, rewards.astype(np.float32), terminated, truncated, played, numbers)

    def _numbers_in(self, infos: Mapping[str, Any], ended: np.ndarray, played: np.ndarray | None) -> Arrays:
        numbers = self._numbers.blank(self.size)
        if numbers or self._figures.summed:
            for row in range(self.size) if played is None else np.flatnonzero(played).tolist():
                info = info_of(infos, row)
                if ended[row]:
                    info = info.get("final_info") or info
                self._figures.add(row, info)
                self._numbers.write(info, numbers, row, ended[row])
        return numbers

    def _end_episodes(self, rows: list[int], now: Arrays, infos: Mapping[str, Any]) -> Arrays:
        """Returns the observations that followed the step, with the final ones of `rows`."""
        final = {key: array.copy() for key, array in now.items()}
        for row in rows:
            info = info_of(infos, row)
            if self._mode is AutoresetMode.SAME_STEP:
                self.spaces.write_observation(info["final_obs"], final, row)
                if MASK in final:
                    final[MASK][row] = True  # the one that came is the next episode's
            self._episodes.append(self.episode(row, info.get("final_info") or info))
        return final

    def _begin_episodes(self, ended: np.ndarray, now: Arrays) -> None:
        self._returns[ended], self.lengths[ended] = 0, 0
        for row in np.flatnonzero(ended).tolist():
            self._figures.reset(row)
        if self._mode is AutoresetMode.DISABLED:
            fresh = self._arrays(*self._vector.reset(options={"reset_mask": ended}))
            for key, array in now.items():
                array[ended] = fresh[key][ended]

    def _arrays(self, observations: Any, infos: Mapping[str, Any]) -> Arrays:
        arrays = {
            leaf.key: leaf.read(observations, self.size).astype(leaf.dtype) for leaf in self.spaces.leaves
        }
        if self.spaces.masked:
            holder = observations if self.spaces.mask_in_observation else infos
            arrays[MASK] = np.array(holder[MASK], bool).reshape(self.size, -1)
        return arrays
