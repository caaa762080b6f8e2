"""Envs that train in C++. Evaluation and video play Gymnasium's form of the same env."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv

from toolkit.envs.adapters.atari import AtariVector
from toolkit.envs.adapters.from_envpool import PoolVector


@dataclass(frozen=True)
class EnvPool:
    name: str
    kwargs: Mapping[str, Any]
    flag = "--env-backend envpool"

    def make(self, size: int, step_limit: int | None) -> VectorEnv:
        limit = {"max_episode_steps": step_limit} if step_limit else {}
        return PoolVector(self.name, size, {**self.kwargs, **limit})


@dataclass(frozen=True)
class AtariPool:
    kwargs: Mapping[str, Any]
    frame_size: int
    frame_stack: int
    flag = "--vectorized"

    def make(self, size: int, step_limit: int | None) -> VectorEnv:
        return AtariVector(size, self.kwargs, self.frame_size, self.frame_stack, step_limit)
