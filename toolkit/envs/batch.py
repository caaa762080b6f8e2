"""Several envs stepped as one, in NumPy."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from toolkit.envs.attributes import set_attributes
from toolkit.envs.generators import OwnGenerators
from toolkit.envs.info_numbers import Episode, Figures, StepNumbers
from toolkit.envs.masks import MaskReader, mask_reader
from toolkit.envs.scores import TASK_REWARD
from toolkit.envs.source import EnvSource
from toolkit.errors import InputError
from toolkit.parallel.isolation import close_all
from toolkit.parallel.watchdog import beat
from toolkit.spaces import MASK, Arrays

# What makes an episode begin as it did: a seed, or the state of the env's generator. None is unknown.
Start = int | dict[str, Any] | None


class Step(NamedTuple):
    """What followed one action in each env. After an episode's end, `observations` is its final one."""

    observations: Arrays
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    played: np.ndarray | None = None  # where not all envs take every step, which did
    info: Mapping[str, np.ndarray] = {}  # the numbers under --info-keys


class EnvBatch:
    """Steps envs in turn, and resets each in the step that ends its episode.

    Gymnasium's `SyncVectorEnv` cannot leave some envs out of a step or say which env failed, and merging
    its `info` dicts costs as much as a small env's step.
    """

    def __init__(
        self, source: EnvSource, seeds: Sequence[int], first_index: int = 0, made_with: Sequence[int] = ()
    ) -> None:
        """`made_with` seed the global generators as each env is made. By default `seeds` do."""
        self.spaces, self.size, self.first_index = source.spaces, len(seeds), first_index
        self._returns: Any = [0.0] * self.size  # arrays, where the envs step as one
        self.lengths: Any = [0] * self.size
        self.starts: list[Start] = [None] * self.size
        self._episodes: list[Episode] = []
        warns = not (first_index or source.evaluates)
        self._figures = Figures(self.size, source.info_sum, warns)
        self._numbers = StepNumbers(source.info_keys, warns)
        self.last_numbers = self._numbers.blank(self.size)
        self.observations = self.spaces.empty_observations(self.size)
        self.is_init = np.ones(self.size, bool)
        self._envs: list[Any] = []
        self.last_info: Mapping[str, Any] = {}
        try:
            self._open(source, seeds, made_with or seeds)
        except BaseException:
            self.close()
            raise

    def _open(self, source: EnvSource, seeds: Sequence[int], made_with: Sequence[int]) -> None:
        for seed in made_with:
            self._envs.append(source.make(seed))
            beat()
        self._mask_readers: dict[int, MaskReader | None] = {}
        self.reset(dict(enumerate(seeds)))

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        """Start a new episode in each of the rows that `seeds` names."""
        self.observations = {key: array.copy() for key, array in self.observations.items()}
        self.is_init, fresh = self.is_init.copy(), np.zeros(self.size, bool)
        for row, seed in seeds.items():
            env = self._envs[row]
            self.starts[row] = _generator_state(env) if seed is None else seed
            try:
                observation, info = env.reset(seed=seed)
                beat()
                if seed is not None:
                    self._mask_readers[row] = (
                        mask_reader(env, self.spaces, info) if self.spaces.masked else None
                    )
                self.spaces.write_observation(observation, self.observations, row)
                if read_mask := self._mask_readers[row]:
                    self.observations[MASK][row] = self.spaces.mask_row(read_mask(observation, info))
            except Exception as error:
                error.add_note(f"Raised by env {self.first_index + row} in reset().")
                raise
            self._returns[row], self.lengths[row] = 0.0, 0
            self.is_init[row] = fresh[row] = True
            self._figures.reset(row)
        self._require_usable(self.observations, fresh)

    def step(self, actions: np.ndarray, rows: Sequence[int] | None = None, reset: bool = True) -> Step:
        """Step all envs, or only `rows`. `self.observations` is then what the next actions answer."""
        env_actions = self.spaces.env_actions(actions)
        observations = self.spaces.empty_observations(self.size)
        rewards = np.zeros(self.size, np.float32)
        terminated, truncated = np.zeros(self.size, bool), np.zeros(self.size, bool)
        ended: dict[int, int | None] = {}
        numbers = self.last_numbers = self._numbers.blank(self.size)
        write, returns, lengths = self.spaces.write_observation, self._returns, self.lengths
        for row in range(self.size) if rows is None else rows:
            lengths[row] += 1
            try:
                observation, reward, is_terminal, is_cut, info = self._envs[row].step(env_actions[row])
                write(observation, observations, row)
                rewards[row] = reward = float(reward)
                if numbers:
                    self._numbers.write(info, numbers, row, is_terminal or is_cut)
                if (read_mask := self._mask_readers[row]) and not (is_terminal or is_cut):
                    observations[MASK][row] = self.spaces.mask_row(read_mask(observation, info))
                elif read_mask and not is_terminal:
                    self._write_final_mask(observations[MASK][row], read_mask, observation, info)
            except Exception as error:
                error.add_note(
                    f"Raised by env {self.first_index + row} at step {lengths[row]} of an episode."
                )
                raise
            returns[row] += info.pop(TASK_REWARD) if TASK_REWARD in info else reward
            if self._figures.summed:
                self._figures.add(row, info)
            if is_terminal or is_cut:
                terminated[row], truncated[row], ended[row] = is_terminal, is_cut, None
                self._episodes.append(self.episode(row, info))
        self._require_usable({**numbers, "reward": rewards, **observations}, True)
        self.observations, self.is_init = observations, np.zeros(self.size, bool)
        if ended and reset:
            self.reset(ended)
        return Step(observations, rewards, terminated, truncated, info=numbers)

    def replay(self, starts: Sequence[Start], actions: Sequence[np.ndarray], expected: Arrays) -> bool:
        """Play each env's episode again from its start. Returns whether all arrive at `expected`."""
        for env, start in zip(self._envs, starts, strict=True):
            if isinstance(start, dict):
                env.unwrapped.np_random = np.random.default_rng()
                env.unwrapped.np_random.bit_generator.state = start
                if isinstance(env, OwnGenerators):
                    env.next_seed = start.get("next_seed", 0)
        self.reset({row: start if isinstance(start, int) else None for row, start in enumerate(starts)})
        reached = self.observations
        for step in range(max(map(len, actions))):
            rows = [row for row in range(self.size) if step < len(actions[row])]
            taken = np.zeros((self.size, self.spaces.action_width), self.spaces.action_dtype)
            taken[rows] = [actions[row][step] for row in rows]
            for key, array in self.step(taken, rows, reset=False).observations.items():
                reached[key][rows] = array[rows]
            beat()
            if self.take_episodes():  # it ended sooner than it did before
                return False
        self.observations, self.is_init = reached, np.array(self.lengths) == 0
        return all(np.array_equal(reached[key], expected[key]) for key in reached)

    def episode(self, row: int, info: dict[str, Any]) -> Episode:
        """A row's episode so far. `info` is that of its last step."""
        self.last_info = info
        return self._figures.of_episode(row, info) | {
            "return": float(self._returns[row]),
            "length": int(self.lengths[row]),
        }

    def has_given(self, key: str) -> bool:
        """Whether any step's info has had that one of `--info-keys`."""
        return key in self._numbers.seen

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call, in order."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        for env in self._envs:
            set_attributes(env, values)

    def single(self, row: int) -> gymnasium.Env:
        return self._envs[row]

    def unwrapped(self) -> list[Any]:
        return [env.unwrapped for env in self._envs]

    def close(self) -> None:
        envs, self._envs = self._envs, []
        close_all(env.close for env in envs)

    def _write_final_mask(self, into: np.ndarray, read: MaskReader, observation: Any, info: dict) -> None:
        """A target chooses an action after a time limit. The env need not give a mask there."""
        with suppress(Exception):
            if self.spaces.allows_an_action(mask := self.spaces.mask_row(read(observation, info))):
                into[:] = mask

    def _require_usable(self, arrays: Arrays, acting: np.ndarray | bool) -> None:
        """Stop on numbers that are not finite, or a mask that leaves an `acting` env no action."""
        for key, array in arrays.items():
            if (
                array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size
            ):  # `all` is slower
                row = int(np.argwhere(~np.isfinite(array))[0, 0])
                raise FloatingPointError(self._blame(row, f"a NaN or infinite {key}"))
        for key, (low, high) in self.spaces.discrete_ranges.items():
            if (outside := (arrays[key] < low) | (arrays[key] > high)).any():
                row = int(np.argwhere(outside)[0, 0])
                raise InputError(
                    self._blame(row, f"the {key} {arrays[key][row]}, which is outside its space,")
                )
        if MASK in arrays and (stuck := acting & ~self.spaces.allows_an_action(arrays[MASK])).any():
            raise RuntimeError(self._blame(int(stuck.argmax()), "a mask that allows no action"))

    def _blame(self, row: int, what: str) -> str:
        return f"Env {self.first_index + row} gave {what} at step {self.lengths[row]} of an episode."


def _generator_state(env: gymnasium.Env) -> Start:
    generator = getattr(getattr(env.unwrapped, "np_random", None), "bit_generator", None)
    own = {"next_seed": env.next_seed} if isinstance(env, OwnGenerators) else {}
    return dict(generator.state) | own if isinstance(generator, np.random.PCG64) else None
