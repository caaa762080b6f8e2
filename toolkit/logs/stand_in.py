"""With no env, the spaces come from the log."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from toolkit.envs import EnvSource
from toolkit.envs.source import NO_ENV
from toolkit.errors import InputError
from toolkit.logs.files import read_arrays
from toolkit.logs.naming import reading
from toolkit.spaces import MASK, Arrays

_MOST_OPTIONS = 1_000


class _Spaces(gymnasium.Env):
    def __init__(self, observation_space: Any, action_space: Any, info: dict[str, Any]) -> None:
        self.observation_space, self.action_space, self._info = observation_space, action_space, info

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.observation_space.seed(0)
        return self.observation_space.sample(), self._info

    def step(self, action: Any) -> Any:
        raise InputError("There is no env to play in. Name one with --env.")


def stand_in(config: Any) -> EnvSource:
    """It cannot be played."""
    if config.frame_stack > 1 or config.wrappers:
        raise InputError("--frame-stack and --wrappers change an env, and there is none. Give --env too.")
    with reading(config.data):
        arrays = read_arrays(config.data, config.columns)
        spaces = _space(arrays, "observations", _of_observations), _space(arrays, "actions", _of_actions)
    info, actions = {}, spaces[1]
    if MASK in arrays and isinstance(actions, Discrete):  # an action may be allowed and never have been taken
        width, least = arrays[MASK].shape[-1], int(actions.start)
        is_from_0 = least >= 0 and least + actions.n <= width
        info, actions = {MASK: np.ones(width, bool)}, Discrete(width, start=0 if is_from_0 else least)
    source = EnvSource(functools.partial(_Spaces, spaces[0], actions, info), ignore_keys=config.ignore_keys)
    source.name = NO_ENV
    return source


def _space(arrays: Arrays, whole: str, of_array: Any) -> Any:
    inner = dict.fromkeys(
        name[len(whole) + 1 :].partition("/")[0] for name in arrays if name.startswith(f"{whole}/")
    )
    if inner:
        return Dict({name: _space(arrays, f"{whole}/{name}", of_array) for name in inner})
    array = arrays.get(whole)
    if array is None or array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError(f"it has no rows of numbers under {whole}. It has: {', '.join(arrays) or 'none'}.")
    if not np.isfinite(array).all():
        raise InputError(f"row {np.argwhere(~np.isfinite(array))[0, 0]} of {whole} is NaN or infinite.")
    return of_array(array)


def _of_observations(array: np.ndarray) -> Any:
    if array.ndim == 1 and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < _MOST_OPTIONS:
        return Discrete(int(array.max()) + 1)
    if array.dtype == np.uint8 and array.ndim > 2:
        return Box(0, 255, array.shape[1:], np.uint8)
    return Box(-np.inf, np.inf, array.shape[1:] or (1,))


def _of_actions(array: np.ndarray) -> Any:
    rows = array.reshape(len(array), -1).astype(float)
    low, high = rows.min(0), rows.max(0)
    if array.dtype.kind == "f" or (high - low).max() >= _MOST_OPTIONS:
        return Box(low.astype(np.float32), np.where(high > low, high, low + 1).astype(np.float32))
    counts, starts = (high - low + 1).astype(int), low.astype(int)
    return (
        Discrete(int(counts[0]), start=int(starts[0]))
        if len(low) == 1
        else MultiDiscrete(counts, start=starts)
    )
