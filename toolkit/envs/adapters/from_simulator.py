"""A batched simulator of tensors, in rsl_rl's form or Isaac Lab's, as a Gymnasium vector env.

Neither library is imported. Both forms reset an env in the step that ends its episode.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor
from torch.utils._pytree import tree_map

from toolkit.envs.adapters.plain import space_like
from toolkit.errors import InputError


def is_simulator(env: Any) -> bool:
    bare = getattr(env, "unwrapped", env)
    is_isaac_lab = hasattr(bare, "episode_length_buf") and hasattr(bare, "single_action_space")
    return not isinstance(env, VectorEnv) and (is_isaac_lab or _is_rsl_rl(env))


def _is_rsl_rl(env: Any) -> bool:
    return hasattr(env, "get_observations") and hasattr(env, "num_actions")


class VectorFromSimulator(VectorEnv):
    """`env` came from `make`. One that has no `reset` is made anew to begin other episodes."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: Any, make: Callable[[], Any]) -> None:
        self._env, self._make, self._is_rsl_rl = env, make, _is_rsl_rl(env)
        self._bare = env if self._is_rsl_rl else getattr(env, "unwrapped", env)
        self.num_envs, self.render_mode = self._bare.num_envs, getattr(env, "render_mode", None)
        self._ended: Tensor | None = None  # at the last step
        first = tree_map(lambda values: values[0].numpy(force=True), self.reset()[0])
        self.single_observation_space, self.single_action_space = space_like(first), self._action_space()

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        ended, self._ended = self._ended, None
        if not self._is_rsl_rl:
            return _groups(self._env.reset(seed=seed)[0]), {}
        if seed is not None and hasattr(self._env, "seed"):
            self._env.seed(seed)
        if hasattr(self._env, "reset"):
            self._env.reset()
        elif ended is not None and not ended.all():
            self.close_extras()
            self._env = self._bare = self._make()
        return _groups(self._env.get_observations()), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        result = self._env.step(torch.as_tensor(actions, device=getattr(self._bare, "device", None)))
        if len(result) != (4 if self._is_rsl_rl else 5):
            ends = "dones" if self._is_rsl_rl else "terminated, truncated"
            raise InputError(f"This simulator's step() must return observations, rewards, {ends}, extras.")
        observations, rewards, *ends, extras = result
        if self._is_rsl_rl:
            done = ends[0].bool().flatten()
            # Some leave the flags of earlier steps in their extras.
            truncated = done & extras.get("time_outs", torch.zeros_like(done)).bool().flatten()
            terminated = done & ~truncated
        else:
            terminated, truncated = (flags.bool().flatten() for flags in ends)
        self._ended = terminated | truncated
        return _groups(observations), rewards, terminated, truncated, self._info(extras, rewards.device)

    def render(self) -> Any:
        return [self._env.render()]

    def close_extras(self, **kwargs: Any) -> None:
        getattr(self._env, "close", lambda: None)()

    def _action_space(self) -> spaces.Space:
        if self._is_rsl_rl:
            bound = getattr(self._env, "clip_actions", None) or np.inf
            return spaces.Box(-bound, bound, (self._env.num_actions,))
        own = self._bare.single_action_space
        return own if isinstance(own, spaces.Space) else spaces.Box(own.low, own.high, own.shape)

    def _info(self, extras: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        """Its `log` has means over the envs that have just ended, which each of those so gets."""
        info: dict[str, Any] = {}
        for name, value in extras.get("log", {}).items():
            mean = torch.as_tensor(value, dtype=torch.float32, device=device).mean()
            info[name.lstrip("/").replace("/", ".")] = mean.expand(self.num_envs)
        for name, value in extras.items():
            if isinstance(value, Tensor) and value.shape[:1] == (self.num_envs,) and name != "time_outs":
                info[name] = value
        if (final := extras.get("final_obs")) is not None:
            info["final_obs"] = _groups(final)
        return info


def _groups(observations: Any) -> Any:
    if isinstance(observations, Tensor):
        return observations
    if not hasattr(observations, "items"):
        raise InputError(
            f"This simulator's observations are a {type(observations).__name__}. Return a tensor, or a "
            "TensorDict or dict of groups, as rsl_rl 3 and later do."
        )
    return {name: _groups(group) for name, group in observations.items()}
