"""Keeping a score the task's own, where a wrapper or a transform scales the rewards that are trained on."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorWrapper

TASK_REWARD = "toolkit_task_reward"
"""The key in `info` of a step's reward as it was before that."""
_SCALERS = (
    wrappers.ClipReward,
    wrappers.NormalizeReward,
    wrappers.vector.ClipReward,
    wrappers.vector.NormalizeReward,
)


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers from the outermost, and then the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)


class Tally(gymnasium.Wrapper):
    """Sums the rewards at its place among the wrappers, which may take several steps for one."""

    total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += float(result[4].get(TASK_REWARD, result[1]))
        return result


class Scored(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, tally: Tally) -> None:
        super().__init__(env)
        self._tally = tally

    def step(self, action: Any) -> Any:
        self._tally.total = 0.0
        *result, info = self.env.step(action)
        return *result, {**info, TASK_REWARD: self._tally.total}


class _VectorTally(VectorWrapper):
    def step(self, actions: Any) -> Any:
        *result, infos = self.env.step(actions)
        return *result, {TASK_REWARD: result[1] + 0, **infos}


def with_own_score(env: Any) -> Any:
    """For an env that came with Gymnasium's reward wrappers around it."""
    scalers: list[Any] = [layer for layer in layers(env) if isinstance(layer, _SCALERS)]
    for scaler in scalers[-1:]:
        if isinstance(env, VectorEnv):
            scaler.env = _VectorTally(scaler.env)
        else:
            scaler.env = tally = Tally(scaler.env)
            return Scored(env, tally)
    return env


def normalizes_observations(env: Any) -> bool:
    kinds = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
    return any(isinstance(layer, kinds) and layer.update_running_mean for layer in layers(env))


NORMALIZED = (
    "The env has Gymnasium's NormalizeObservation around it, whose statistics would reach neither evaluation "
    "nor a checkpoint. Take it off, and use --normalize, or VecNormV2 with --collector torchrl."
)
