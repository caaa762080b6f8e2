"""EnvPool's C++ envs as a Gymnasium vector env."""

import ctypes
import functools
import multiprocessing
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch.utils._pytree import tree_map

from toolkit.errors import InputError, require_extra, suggest


class PoolVector(VectorEnv):
    """Ended envs are reset by name. Left to itself, EnvPool spends their next step on it."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, name: str, size: int, kwargs: Mapping[str, Any]) -> None:
        can_draw = _load_egl()
        require_extra("--env-backend envpool", "envpool", "envpool")
        import envpool

        if name not in (known := envpool.list_all_envs()):
            raise InputError(
                f"EnvPool has no {name}.{suggest(name, known)} Check --env, or leave out --env-backend."
            )
        threads = 1 if multiprocessing.parent_process() else 0  # a worker has one core; 0 takes them all
        self._options = {"task_id": name, "num_envs": size, "num_threads": threads, **kwargs}
        self.render_mode = kwargs.get("render_mode")
        try:
            spec = envpool.make_spec(**{k: v for k, v in self._options.items() if k != "render_mode"})
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"EnvPool cannot make {name} ({error}). Check --env-kwargs.") from None
        if spec.config.max_num_players > 1:
            raise InputError(f"EnvPool's {name} has several players. Choose a task with one.")
        if self.render_mode and not can_draw and "mujoco" in type(spec).__mro__[1].__module__:
            raise InputError(
                "EnvPool's MuJoCo tasks draw with EGL. Install it, as from Debian's libegl1, and record in a "
                "process that has not imported envpool itself."
            )
        # Some of its envs, such as CliffWalking, ignore the limit.
        self._limit, self._lengths = kwargs.get("max_episode_steps") or np.inf, np.zeros(size, int)
        self.num_envs, self._make = size, envpool.make_gymnasium
        self.single_observation_space = _with_true_bounds(spec.gymnasium_observation_space)
        self.single_action_space = spec.gymnasium_action_space

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        # A pool takes its seed only when it is made, and adds each env's index.
        if seed is not None or not hasattr(self, "_pool"):
            self.close_extras()
            self._pool = self._make(**self._options, seed=(seed or 0) % (2**31 - self.num_envs))
        rows = np.flatnonzero(options["reset_mask"]) if options else np.arange(self.num_envs)
        self._lengths[rows] = 0
        observations, info = self._pool.reset(rows.astype(np.int32))

        def by_env(values: np.ndarray) -> np.ndarray:
            whole = np.zeros((self.num_envs, *values.shape[1:]), values.dtype)
            whole[info["env_id"]] = values
            return whole

        return tree_map(by_env, observations), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observations, rewards, terminated, truncated, _ = self._pool.step(actions)
        self._lengths += 1
        return observations, rewards, terminated, truncated | (self._lengths >= self._limit), {}

    def render(self) -> Any:
        return list(self._pool.render())

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_pool"):
            self._pool.close()


def _with_true_bounds(space: Any) -> spaces.Space:
    """For no lower bound, EnvPool writes the least positive number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _with_true_bounds(part)) for name, part in space.items()])
    if (
        isinstance(space, spaces.Box)
        and space.dtype.kind == "f"
        and (space.low == np.finfo(space.dtype).tiny).all()
    ):
        return spaces.Box(-np.inf, np.inf, space.shape, space.dtype.type)
    return space


@functools.cache
def _load_egl() -> bool:
    """Unless it is loaded before EnvPool is, a MuJoCo task ends the process at its first picture."""
    if sys.platform != "linux":
        return True
    try:
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return "envpool" not in sys.modules
