"""What a goal env's steps would have paid, had they aimed at another goal.

TorchRL's `HERReplayBuffer` takes its goals from before the step, and leaves an episode's end where it was.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.spaces.layout import ACHIEVED, DESIRED


class Hindsight:
    def __init__(self, env: EnvSource) -> None:
        if "compute_reward" not in env.goal_rules or not {ACHIEVED, DESIRED} <= set(env.spaces.keys):
            raise InputError(
                f"--hindsight needs a goal env, and {env.name} is not one. Give it a Dict observation with "
                "achieved_goal and desired_goal, and a method compute_reward(achieved, desired, info)."
            )
        self._rules = {name: _Rule(name, rule) for name, rule in env.goal_rules.items()}
        self._is_checked = False

    def check(self, achieved: np.ndarray, desired: np.ndarray, rewards: np.ndarray) -> None:
        if not self._is_checked and not np.allclose(self.rewards(achieved, desired), rewards, 1e-3, 1e-4):
            notice(
                "warning: the env's compute_reward does not give the rewards that its steps pay, so "
                "--hindsight mixes two kinds. Look for a wrapper that changes them, or a use of info."
            )
        self._is_checked = True

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self._rules["compute_reward"](achieved, desired)

    def ends(self, achieved: np.ndarray, desired: np.ndarray, as_played: np.ndarray) -> np.ndarray:
        rule = self._rules.get("compute_terminated")
        return as_played if rule is None else rule(achieved, desired).astype(bool)


class _Rule:
    """Calls an env's method for many goals at once, if that gives what one at a time does."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name, self._method = name, method
        self._takes_many: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._takes_many is None:
            # A method for one goal may take a norm over them all, so some of these are reached and some not.
            trial = [np.concatenate([goals[:8], achieved[:8]]) for goals in (achieved, desired)]
            singly, self._takes_many = self._singly(*trial), False
            with suppress(Exception):
                together = self._together(*trial)
                self._takes_many = together.shape == singly.shape and np.allclose(together, singly)
        return (self._together if self._takes_many else self._singly)(achieved, desired)

    def _together(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.asarray(self._method(achieved, desired, [{}] * len(achieved)), np.float32)

    def _singly(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        try:
            values = [self._method(*pair, {}) for pair in zip(achieved, desired, strict=True)]
            return np.array(values, np.float32).reshape(len(achieved))
        except Exception as error:
            raise InputError(
                f"The env's {self._name} failed ({error!r}). For --hindsight it must give one number from "
                "the two goals alone, with an empty info."
            ) from error
