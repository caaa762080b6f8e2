"""Where each env stands between two batches, in a form that needs no pickled env.

A position is how the episode began and the actions since. Replaying those and comparing the observation shows
whether the env really is where it was.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.envs.batch import EnvBatch

Positions = dict[int, dict[str, Any]]
_LONGEST_REPLAY = 30_000


class ActionLog:
    """The actions of the episodes that are under way."""

    def __init__(self, envs: EnvBatch) -> None:
        self._envs = envs
        self._actions = np.zeros((envs.size, 0, envs.spaces.action_width), envs.spaces.action_dtype)

    def extend(self, actions: np.ndarray) -> None:
        joined = np.concatenate([self._actions, actions], 1)
        self._actions = joined[:, max(0, joined.shape[1] - min(max(self._envs.lengths), _LONGEST_REPLAY)) :]

    def positions(self) -> list[dict[str, Any]] | None:
        envs, kept = self._envs, self._actions.shape[1]
        if None in envs.starts or max(envs.lengths) > kept:
            return None
        return [
            {
                "start": envs.starts[row],
                "actions": self._actions[row, kept - envs.lengths[row] :],
                "observation": {key: array[row, ...] for key, array in envs.observations.items()},
            }
            for row in range(envs.size)
        ]

    def restore(self, positions: list[Mapping[str, Any]]) -> bool:
        """Put the envs back. Returns whether they all arrived where they were."""
        envs, actions = self._envs, [position["actions"] for position in positions]
        expected = {key: np.stack([p["observation"][key] for p in positions]) for key in envs.observations}
        try:
            if not envs.replay([position["start"] for position in positions], actions, expected):
                return False
        except Exception:  # an env that went another way may refuse the old actions
            return False
        longest = max(envs.lengths)
        self._actions = np.stack([np.pad(taken, ((longest - len(taken), 0), (0, 0))) for taken in actions])
        return True
