"""What a goal env's steps would have paid, had they aimed at another goal.

TorchRL's `HERReplayBuffer` takes its goals from before the step, and leaves an episode's end where it was.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from toolkit.envs import EnvSource
from toolkit.errors import InputError
from toolkit.spaces.layout import ACHIEVED, DESIRED

_BATCHES_AHEAD = 3  # that a collector may have played before a change to the env


class Hindsight:
    def __init__(self, env: EnvSource) -> None:
        if "compute_reward" not in env.goal_rules or not {ACHIEVED, DESIRED} <= set(env.spaces.keys):
            raise InputError(
                f"--hindsight needs a goal env, and {env.name} is not one. Give it a Dict observation with "
                "achieved_goal and desired_goal, and a method compute_reward(achieved, desired, info)."
            )
        self._env, self._rules = env, {name: _Rule(name, rule) for name, rule in env.goal_rules.items()}
        self._changes: dict[str, Any] = {}
        self._unchecked_batches = 0
        self.at_goal = {"ended": False, "went_on": False}
        """What episodes have been seen to do on reaching their goal."""

    @property
    def has_changed(self) -> bool:
        """Whether the env may no longer pay as it did."""
        return bool(self._changes)

    def observe(self, achieved: np.ndarray, desired: np.ndarray, paid: np.ndarray, ended: np.ndarray) -> None:
        """Take in some steps that were played."""
        if changes := {k: v for k, v in self._env.changes.items() if v is not self._changes.get(k, self)}:
            self._env.change_trial(changes)
            self._changes, self._unchecked_batches = self._changes | changes, _BATCHES_AHEAD
        if self._unchecked_batches:
            self._unchecked_batches -= 1
            return
        rewards = self.rewards(achieved, desired)
        for row in np.flatnonzero(~np.isclose(rewards, paid, 1e-3, 1e-4)):
            raise InputError(
                f"A step paid {paid[row]:g}, but the env's compute_reward gives {rewards[row]:g} for its "
                "goals and an empty info, so --hindsight would learn other rewards. Move what else it needs "
                "into achieved_goal, and any wrapper's change into compute_reward."
            )
        if "compute_terminated" not in self._rules:
            self._learn_ends(achieved, desired, rewards, ended)

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self._rules["compute_reward"](achieved, desired)

    def ends(self, achieved: np.ndarray, desired: np.ndarray, aimed_at: np.ndarray, ended: np.ndarray) -> Any:
        """Under the goals `desired`, of steps that were `aimed_at` others and then `ended`."""
        if rule := self._rules.get("compute_terminated"):
            return rule(achieved, desired).astype(bool)
        if self.at_goal["went_on"] or not self.at_goal["ended"]:
            return ended
        return self._reaches(achieved, desired) | (ended & ~self._reaches(achieved, aimed_at))

    def _reaches(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self.rewards(achieved, desired) == self.rewards(desired, desired)

    def _learn_ends(self, achieved: np.ndarray, desired: np.ndarray, rewards: np.ndarray, ended: Any) -> None:
        reached = rewards == self.rewards(desired, desired)
        self.at_goal["ended"] |= bool((reached & ended).any())
        self.at_goal["went_on"] |= bool((reached & ~ended).any())
        if (ended & ~reached).any() and len(np.unique(rewards[~reached])) > 2:
            raise InputError(
                "The env's episodes terminate, and its rewards do not show whether at the goal. For "
                "--hindsight, give it compute_terminated(achieved, desired, info)."
            )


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
