"""`--atari`: the usual preprocessing, by Gymnasium's wrapper for one env or by ALE's vector env for many."""

import multiprocessing
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from toolkit.errors import InputError

_PASSED_ON = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
_IMPLIED = {"frameskip": 1, "obs_type": "rgb"}


def preprocessed(frame_size: int, env: gymnasium.Env) -> gymnasium.Env:
    if not hasattr(env.unwrapped, "ale"):
        raise InputError("--atari needs an Atari env, such as ALE/Pong-v5.")
    return gymnasium.wrappers.AtariPreprocessing(env, screen_size=frame_size)


class AtariVector(VectorEnv):
    """ALE's vector env, made to give what the wrappers give.

    It stacks frames itself, because ALE's stack begins an episode black, and Gymnasium's with copies of the
    first frame.
    """

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(
        self, size: int, kwargs: Mapping[str, Any], frame_size: int, frame_stack: int, limit: int | None
    ) -> None:
        from ale_py.vector_env import AtariVectorEnv

        for name, value in kwargs.items():
            if name not in _PASSED_ON and value != _IMPLIED.get(name):
                raise InputError(f"ALE's vector env cannot take {name}={value!r}. Leave out --vectorized.")
        self._ale = AtariVectorEnv(
            **{name: kwargs[name] for name in _PASSED_ON if name in kwargs},
            num_envs=size,
            num_threads=1 if multiprocessing.parent_process() else 0,  # a worker has one core
            img_height=frame_size,
            img_width=frame_size,
            stack_num=1,
            reward_clipping=False,
            use_fire_reset=False,
        )
        self._shape = (frame_stack,) * (frame_stack > 1) + (frame_size, frame_size)
        self._stacks = np.zeros((size, frame_stack, frame_size, frame_size), np.uint8)
        self._limit, self._lengths, self.num_envs = limit or np.inf, np.zeros(size, int), size
        self.single_observation_space = gymnasium.spaces.Box(0, 255, self._shape, np.uint8)
        self.single_action_space = self._ale.single_action_space

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        seed = None if seed is None else seed % (2**31 - self.num_envs)
        frames, infos = self._ale.reset(seed=seed, options=options)
        rows = options["reset_mask"] if options else slice(None)
        self._stacks[rows], self._lengths[rows] = frames[rows], 0
        return self._stacks.reshape(-1, *self._shape), _figures(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        frames, rewards, terminated, truncated, infos = self._ale.step(actions)
        self._stacks = np.concatenate([self._stacks[:, 1:], frames], 1)
        self._lengths += 1
        is_cut = truncated | (self._lengths >= self._limit)
        return self._stacks.reshape(-1, *self._shape), rewards, terminated, is_cut, _figures(infos)


def _figures(infos: dict[str, Any]) -> dict[str, Any]:
    return {name: column for name, column in infos.items() if name != "env_id"}
