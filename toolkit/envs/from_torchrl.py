"""A user's own TorchRL env as a Gymnasium env."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torchrl import data
from torchrl.envs import EnvBase

from toolkit.errors import InputError


class FromTorchRL(gymnasium.Env):
    """For one unbatched env with one action key. Its observation is a Dict of its observation spec."""

    def __init__(self, env: EnvBase) -> None:
        if env.batch_size or len(env.action_keys) != 1:
            raise InputError(
                "A TorchRL env must have no batch size and one action key. The toolkit batches it."
            )
        self._env, self._action_spec = env, env.full_action_spec[env.action_key]
        self.observation_space = _space(env.observation_spec)
        self._one_hot = type(self._action_spec) is data.OneHot
        self.action_space = (
            spaces.Discrete(self._action_spec.n) if self._one_hot else _space(self._action_spec)
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.set_seed(seed)
        self._state = self._env.reset()
        return _values(self.observation_space, self._state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        spec, value = self._action_spec, torch.as_tensor(action)
        value = torch.nn.functional.one_hot(value, spec.n) if self._one_hot else value
        stepped = self._env.step(self._state.set(self._env.action_key, value.to(spec.device, spec.dtype)))
        after, self._state = stepped["next"], self._env.step_mdp(stepped)
        terminated, done = bool(after["terminated"]), bool(after["done"])
        reward = float(after[self._env.reward_key])
        return _values(self.observation_space, after), reward, terminated, done and not terminated, {}

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


def _space(spec: Any) -> spaces.Space:
    if isinstance(spec, data.Composite):
        return spaces.Dict({key: _space(child) for key, child in spec.items()})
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


def _values(space: spaces.Space, value: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _values(child, value[key]) for key, child in space.items()}
    return value.numpy(force=True).astype(space.dtype) if isinstance(value, torch.Tensor) else value
