"""One env of a Gymnasium vector env."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from toolkit.envs.scores import TASK_REWARD


class SingleEnv(gymnasium.Env):
    """A vector env of size one, for work that needs each env alone: evaluation, and whole episodes."""

    def __init__(self, vector: VectorEnv) -> None:
        self.vector, self.render_mode = vector, vector.render_mode
        self.observation_space, self.action_space = (
            vector.single_observation_space,
            vector.single_action_space,
        )
        self._batch_space = batch_space(self.observation_space, 1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observations, infos = self.vector.reset(seed=seed)
        return self._only(observations), info_of(infos, 0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observations, rewards, terminated, truncated, infos = self.vector.step(batched(self.vector, [action]))
        info, has_ended = info_of(infos, 0), terminated[0] or truncated[0]
        observation = info["final_obs"] if has_ended and "final_obs" in info else self._only(observations)
        score = {TASK_REWARD: float(info[TASK_REWARD])} if TASK_REWARD in info else {}
        return (
            observation,
            float(rewards[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            (info.get("final_info") or info) | score,
        )

    def render(self) -> Any:
        return None if self.render_mode is None else (self.vector.render() or [None])[0]

    def close(self) -> None:
        self.vector.close()

    def _only(self, observations: Any) -> Any:
        return next(iterate(self._batch_space, observations))


def batched(vector: VectorEnv, actions: Any) -> Any:
    space = vector.single_action_space
    if space.shape is not None:  # `concatenate` would go through them one by one
        return np.asarray(actions, space.dtype)
    empty: Any = create_empty_array(space, vector.num_envs)
    return concatenate(space, actions, empty)


def info_of(infos: Mapping[str, Any], row: int) -> dict[str, Any]:
    """One env's part of a vector env's `info`, where `_key` says which envs gave `key`."""
    return {
        key: info_of(value, row) if isinstance(value, Mapping) else value[row]
        for key, value in infos.items()
        if not key.startswith("_")
        and (
            infos[f"_{key}"][row]
            if f"_{key}" in infos
            else isinstance(value, Mapping | list | tuple) or np.ndim(value) > 0
        )
    }
