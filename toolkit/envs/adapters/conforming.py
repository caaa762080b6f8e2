"""What an env may return. Everything past here sees Gymnasium's forms, in NumPy."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch.utils._pytree import tree_leaves, tree_map

from toolkit.envs.generators import Generators
from toolkit.envs.scores import TASK_REWARD
from toolkit.errors import InputError

_OLD_NAMES = {"final_observation": "final_obs", "_final_observation": "_final_obs"}


def as_numpy(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    if isinstance(value, Mapping):
        return {key: as_numpy(item) for key, item in value.items()}
    return tuple(map(as_numpy, value)) if type(value) is tuple else value


def takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(own.kind is own.VAR_KEYWORD for own in parameters.values())


def after_reset(result: Any) -> tuple[Any, dict]:
    """Old Gym returns no `info`."""
    has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    return as_numpy(result) if has_info else (as_numpy(result), {})


def with_cost_in_info(result: Any) -> Any:
    """Safety-Gymnasium's six results have the cost after the reward."""
    if isinstance(result, tuple | list) and len(result) == 6 and isinstance(result[5], Mapping):
        return *result[:2], *result[3:5], {**result[5], "cost": result[2]}
    return result


def after_step(result: Any) -> tuple[Any, float, bool, bool, dict]:
    result = with_cost_in_info(result)
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise InputError(f"step() returned {found}. Return observation, reward, terminated, truncated, info.")
    observation, reward, *ends, message = result
    info = as_numpy(message) if isinstance(message, Mapping) else {"message": message}
    if len(ends) == 1:  # old Gym marks a time limit in `info`
        is_cut = bool(info.pop("TimeLimit.truncated", False))
        ends = [ends[0] and not is_cut, is_cut]
    if type(reward) is not float:
        if (array := np.asarray(as_numpy(reward))).size != 1 or array.dtype.kind not in "biuf":
            raise InputError(
                f"step() returned the reward {reward!r}, which must be one number. A wrapper that makes it "
                "one goes inside the function that --env names, and not in --wrappers."
            )
        reward = float(array.item())
    if type(observation) is not np.ndarray:
        observation = as_numpy(observation)
    return observation, reward, bool(ends[0]), bool(ends[1]), info


class Conforming(gymnasium.Wrapper):
    """A user's Gymnasium env, which may return tensors, or keep to parts of the old API."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        more = {} if options is None else {"options": options}
        return after_reset(self.env.reset(seed=seed, **more))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return after_step(self.env.step(action))


class ConformingVector(VectorWrapper):
    """A vector env whose results are arrays of the usual types, with any final observation in `final_obs`.

    One that returns tensors is given its actions as tensors on the same `device`, if it `takes_tensors`.
    If it resets in the same step and drops the final observation, the one before stands in for that. Leaving
    the step out instead would lose its reward.
    """

    def __init__(
        self, make: Callable[[], VectorEnv], seed: int | None, clips_rewards: bool, takes_tensors: bool
    ) -> None:
        self.takes_tensors = takes_tensors
        self.device: torch.device | None = None
        self.call = Generators(seed).call if seed is not None else lambda function, *a, **k: function(*a, **k)
        if not isinstance(env := self.call(make), VectorEnv):
            raise InputError(
                f"A callable that takes num_envs must return a vector env, not a {type(env).__name__}."
            )
        super().__init__(env)
        self._clips_rewards, self._ended = clips_rewards, np.zeros(env.num_envs, bool)
        self._is_mode_declared = "autoreset_mode" in env.metadata
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        self._ended[:] = False
        given = {"seed": seed} if options is None else {"options": options}
        result = self.call(self.env.reset, **given)
        self.device = next((x.device for x in tree_leaves(result[0]) if isinstance(x, torch.Tensor)), None)
        observations, infos = after_reset(result)
        self._remember(observations)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if self.takes_tensors and self.device is not None:
            actions = tree_map(lambda array: torch.as_tensor(array, device=self.device), actions)
        if len(result := with_cost_in_info(self.call(self.env.step, actions))) != 5:
            raise InputError(
                "A vector env's step() must return observations, rewards, terminated, truncated, info."
            )
        observations, rewards, terminated, truncated, infos = map(as_numpy, result)
        rewards = self._column(rewards, "rewards", None)
        terminated = self._column(terminated, "done flags", bool)
        truncated = self._column(truncated, "done flags", bool)
        if not isinstance(infos, Mapping):
            raise InputError("A vector env's info must be one dict of arrays, and not a list of dicts.")
        infos = {_OLD_NAMES.get(key, key): value for key, value in infos.items()}
        if not self._is_mode_declared:
            self._require_default_mode(rewards, terminated | truncated, infos)
        if self.mode is AutoresetMode.SAME_STEP and (terminated | truncated).any():
            infos.setdefault("final_obs", self._last)
        self._remember(observations)
        if self._clips_rewards:
            rewards, infos[TASK_REWARD] = rewards.clip(-1, 1), rewards
        return observations, rewards, terminated, truncated, infos

    def _remember(self, observations: Any) -> None:
        if self.mode is AutoresetMode.SAME_STEP:
            self._last = copy.deepcopy(observations)  # an env may reuse its arrays

    def _column(self, values: Any, name: str, dtype: Any) -> np.ndarray:
        if (array := np.asarray(values, dtype)).size != self.num_envs:
            raise InputError(f"The vector env's {name} have shape {array.shape}, for {self.num_envs} envs.")
        return array if array.ndim == 1 else array.reshape(-1)

    def _require_default_mode(self, rewards: np.ndarray, ended: np.ndarray, infos: Mapping[str, Any]) -> None:
        if "final_obs" in infos or (rewards[self._ended] != 0).any() or ended[self._ended].any():
            raise InputError(
                "The vector env names no autoreset mode, and does not act as the default. If it resets in "
                "the step that ends an episode, set metadata['autoreset_mode'] to SAME_STEP, and if you "
                "can, put the episode's last observations in info['final_obs']."
            )
        self._ended = ended
