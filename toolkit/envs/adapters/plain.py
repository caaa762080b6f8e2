"""Envs that are not Gymnasium's."""

import inspect
import random
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from toolkit.envs.adapters.conforming import after_reset, after_step
from toolkit.errors import InputError

_ACTION_COUNTS = ("n_actions", "num_actions", "action_size")


class PlainEnv(gymnasium.Env):
    """Adapts an old Gym env, or any object with `reset(...)` and `step(action)`.

    `reset` returns a state, as an array or a tensor. `step` returns `(state, reward, done, message)`. Spaces
    that are not given come from the object's attributes, and for observations from a first state.
    """

    def __init__(
        self,
        env: Any,
        *,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        reset_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._env, self._reset_kwargs = env, dict(reset_kwargs or {})
        self.metadata = {"render_modes": []} | dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        if callable(getattr(env, "render", None)) and "mode" in inspect.signature(env.render).parameters:
            self.render_mode = "rgb_array" if "rgb_array" in self.metadata.get("render.modes", ()) else None
        self.action_space = action_space if action_space is not None else _action_space(env)
        if observation_space is None:
            declared = getattr(env, "observation_space", None)
            observation_space = space_like(self._first(None)[0]) if declared is None else _converted(declared)
        self.observation_space = observation_space

    def __getattr__(self, name: str) -> Any:
        """So that `action_masks`, `use_for_evaluation` and the like are found."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None:
            # Such envs often draw from the global generators. Within a run, those are then its own.
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if callable(getattr(self._env, "seed", None)):
                self._env.seed(seed)
        if isinstance(self._env, gymnasium.Env):
            self._env.np_random = self.np_random
        return self._first(seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return after_step(self._env.step(action))

    def render(self) -> Any:
        has_mode = "mode" in inspect.signature(self._env.render).parameters
        return self._env.render(mode="rgb_array") if has_mode else self._env.render()

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()

    def _first(self, seed: int | None) -> tuple[Any, dict]:
        is_seeded = seed is not None and "seed" in inspect.signature(self._env.reset).parameters
        try:
            return after_reset(self._env.reset(**({"seed": seed} if is_seeded else {}) | self._reset_kwargs))
        except TypeError as error:
            if "reset()" not in str(error):
                raise
            raise InputError(f"{error}. Give its arguments with --reset-kwargs name=value.") from None


def space_like(state: Any) -> spaces.Space:
    if isinstance(state, Mapping):
        return spaces.Dict({key: space_like(part) for key, part in state.items()})
    array = np.asarray(state)
    if array.dtype.kind not in "biuf":
        raise InputError(f"reset() returned a {type(state).__name__}. It must return an array or a tensor.")
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape)


def _action_space(env: Any) -> spaces.Space:
    for name in ("action_space", *_ACTION_COUNTS):
        if (declared := getattr(env, name, None)) is not None:
            return (
                spaces.Discrete(int(declared))
                if isinstance(declared, int | np.integer)
                else _converted(declared)
            )
    raise InputError(
        f"{type(env).__name__} does not say what its actions are. Give their number with --actions, "
        "or give it an `action_space` or `n_actions` attribute."
    )


def _converted(space: Any) -> spaces.Space:
    """Old Gym's space as Gymnasium's, without importing old Gym."""
    kind = type(space).__name__
    if isinstance(space, spaces.Space):
        return space
    if kind == "Discrete":
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if kind == "Box":
        return spaces.Box(space.low, space.high, dtype=space.dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(space.nvec)
    if kind == "MultiBinary":
        return spaces.MultiBinary(space.n)
    if kind == "Dict":
        return spaces.Dict({name: _converted(child) for name, child in space.spaces.items()})
    if kind == "Tuple":
        return spaces.Tuple(_converted(child) for child in space.spaces)
    raise InputError(f"Cannot read the space {space!r}. Give a Gymnasium space to toolkit.envs.PlainEnv.")
