"""A user's own TorchRL env as a Gymnasium env."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torchrl import data
from torchrl.envs import EnvBase

from toolkit.envs.scores import TASK_REWARD
from toolkit.envs.transforms import TaskRewards
from toolkit.errors import InputError


class FromTorchRL(gymnasium.Env):
    """For one unbatched env. Its observation is a Dict of its observation spec."""

    def __init__(self, env: EnvBase) -> None:
        self.torchrl, self._rewards = env, TaskRewards.within(env)
        self.observation_space, self.action_space = _spaces(env, ())

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self.torchrl.set_seed(seed)
        self._state = self.torchrl.reset()
        _info(self._rewards)
        return values_in(self.observation_space, self._state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        stepped = self.torchrl.step(set_action(self.torchrl, self._state, torch.as_tensor(action)))
        after, self._state = stepped["next"], self.torchrl.step_mdp(stepped)
        terminated, done = bool(after["terminated"]), bool(after["done"])
        reward = float(after[self.torchrl.reward_key])
        info = {key: value.item() for key, value in _info(self._rewards).items()}
        return values_in(self.observation_space, after), reward, terminated, done and not terminated, info

    def close(self) -> None:
        self.torchrl.close(raise_if_closed=False)


class VectorFromTorchRL(VectorEnv):
    """For an env whose batch size is (envs,)."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, env: EnvBase, size: int) -> None:
        self.torchrl, self.num_envs, self._rewards = env, size, TaskRewards.within(env)
        self.single_observation_space, self.single_action_space = _spaces(env, (size,))
        self.observation_space = batch_space(self.single_observation_space, size)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.torchrl.set_seed(seed)
        if options:
            rows = torch.as_tensor(options["reset_mask"], device=self._state["done"].device)
            self._state.set("_reset", rows.reshape(self._state["done"].shape))
        self._state: Any = self.torchrl.reset(self._state if options else None)
        _info(self._rewards)
        return values_in(self.single_observation_space, self._state), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        stepped = self.torchrl.step(set_action(self.torchrl, self._state, torch.as_tensor(actions)))
        after, self._state = stepped["next"], self.torchrl.step_mdp(stepped)
        rewards, terminated, done = (
            after[key].numpy(force=True).flatten() for key in (self.torchrl.reward_key, "terminated", "done")
        )
        return (
            values_in(self.single_observation_space, after),
            rewards,
            terminated,
            done & ~terminated,
            _info(self._rewards),
        )

    def close_extras(self, **kwargs: Any) -> None:
        self.torchrl.close(raise_if_closed=False)


def _info(rewards: TaskRewards | None) -> dict[str, Any]:
    return {TASK_REWARD: rewards.take()} if rewards else {}


def set_action(env: EnvBase, state: Any, action: torch.Tensor) -> Any:
    spec = env.full_action_spec[env.action_key]
    action = torch.nn.functional.one_hot(action, spec.n) if type(spec) is data.OneHot else action
    return state.set(env.action_key, action.to(spec.device, spec.dtype))


def _spaces(env: EnvBase, batch_size: tuple[int, ...]) -> tuple[spaces.Space, spaces.Space]:
    if tuple(env.batch_size) != batch_size or len(env.action_keys) != 1:
        raise InputError(
            "A TorchRL env must have one action key and no batch size, "
            "or come from a callable that takes num_envs and have the batch size (num_envs,)."
        )
    if len(env.reward_keys) != 1 or env.full_reward_spec_unbatched[env.reward_key].shape.numel() != 1:
        raise InputError(
            "This TorchRL env pays several rewards at a step, as one with several agents does. Give it one "
            "reward, or for mappo make it batched, by a callable that takes num_envs."
        )
    action = action_space_of(env.full_action_spec_unbatched[env.action_key])
    return space_of(env.full_observation_spec_unbatched), action


def action_space_of(spec: Any) -> spaces.Space:
    if isinstance(spec, data.MultiOneHot):
        raise InputError(
            "MultiOneHot actions are not supported. Give the env a MultiCategorical action spec."
        )
    return spaces.Discrete(spec.n) if type(spec) is data.OneHot else space_of(spec)


def space_of(spec: Any) -> spaces.Space:
    if isinstance(spec, data.Composite):
        return spaces.Dict({key: space_of(child) for key, child in spec.items()})
    if isinstance(spec, data.NonTensor):
        return spaces.Space()
    shape = tuple(spec.shape)
    if isinstance(spec, data.Binary | data.OneHot):
        return spaces.MultiBinary(shape)
    if isinstance(spec, data.MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.numpy(force=True))
    if isinstance(spec, data.Categorical):
        return spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else spaces.Discrete(spec.n)
    low, high = (bound.expand(shape).numpy(force=True) for bound in (spec.space.low, spec.space.high))
    return spaces.Box(low, high, shape, low.dtype)


def values_in(space: spaces.Space, value: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: values_in(child, value[key]) for key, child in space.items()}
    return value.numpy(force=True).astype(space.dtype) if isinstance(value, torch.Tensor) else value
