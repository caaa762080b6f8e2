"""From batches to a log's rows, and from rows back to observations."""

from collections.abc import Collection
from typing import Any

import numpy as np
from tensordict import unravel_key

from toolkit.learn.replay.gathering import Rows
from toolkit.learn.replay.log import BACK, IS_STEP, Columns, Log
from toolkit.models import TensorDictAgent
from toolkit.spaces import MASK

REWARD, TERMINATED, TRUNCATED = (("next", name) for name in ("reward", "terminated", "truncated"))
PLAYED = ("collector", "mask")
_NOT_KEPT = (
    "env",
    "is_init",
    "policy_version",
    "discounted_return",
    PLAYED,
    ("next", "done"),
    ("next", "core_state"),
)


def after(key: Any) -> Any:
    return unravel_key(("next", key))


class Steps:
    """Of observations that are stacks of the last `depth`, a row holds only the newest."""

    def __init__(self, agent: TensorDictAgent, log: Log, depth: int) -> None:
        self._log, self._depth, self._spaces = log, depth, agent.spaces
        self._stacked = agent.spaces.keys if depth > 1 else []
        self.observed = [*agent.spaces.keys, MASK] if agent.spaces.masked else agent.spaces.keys
        self.actions = agent.policy_keys.action_keys
        self._signals = [REWARD, TERMINATED, TRUNCATED]
        self._seen = [*self.observed, *map(after, self.observed)]
        self.last: dict[int, int] = {}  # each env's newest row

    def needed(self, keys: Collection[Any]) -> list[Any]:
        """Of a batch's keys, those that `rows` reads."""
        return [*self._seen, *self.actions, *self._signals, "env", "is_init", *self.extras(keys)]

    def extras(self, keys: Collection[Any]) -> list[Any]:
        """Those that a policy, a recipe or `--info-keys` added."""
        usual = {*self._seen, *self.actions, *self._signals, *_NOT_KEPT, BACK, IS_STEP}
        return [key for key in keys if key not in usual]

    def observations(self, numbers: np.ndarray) -> dict[Any, Rows]:
        """What followed each of these rows."""
        stacks = self._log.lineage(numbers, self._depth) if self._stacked else numbers
        return {key: Rows(key, stacks if key in self._stacked else numbers) for key in self.observed}

    def rows(self, steps: Columns) -> Columns:
        """The rows to append for `steps`, in which each env's lie together, in order."""
        envs, depth = steps["env"], self._depth
        firsts = np.flatnonzero(np.diff(envs, prepend=-1))
        before = np.array([self.last.get(env, -1) for env in envs[firsts].tolist()])
        opens = steps["is_init"].ravel().copy()
        opens[firsts] |= ~self._goes_on(before, {key: steps[key][firsts] for key in self.observed})
        places = np.cumsum(1 + depth * opens) - 1
        openings = places[opens, None] + np.arange(-depth, 0)
        self.last |= dict(zip(envs.tolist(), (self._log.written + places).tolist(), strict=True))
        rows: Columns = {}
        for key in (*self.observed, *self.actions, *self._signals, *self.extras(steps)):
            values = steps[after(key)] if key in self.observed else steps[key]
            values = values[:, -1] if key in self._stacked else values
            rows[key] = np.zeros((places[-1] + 1, *values.shape[1:]), values.dtype)
            rows[key][places] = values
            if key in self.observed:
                rows[key][openings] = steps[key][opens] if key in self._stacked else steps[key][opens, None]
        if MASK in rows:  # a final mask may allow nothing, and a target still has to choose
            rows[MASK][~self._spaces.allows_an_action(rows[MASK])] = True
        back, is_step = np.ones(places[-1] + 1, np.int32), np.zeros(places[-1] + 1, bool)
        back[places[firsts]] = np.where(opens[firsts], 1, self._log.written + places[firsts] - before)
        back[openings[:, 0]], is_step[places] = 0, True
        return rows | {BACK: back, IS_STEP: is_step}

    def _goes_on(self, numbers: np.ndarray, seen: Columns) -> np.ndarray:
        """Whether each row ends at what its env now sees. It may not, after a resume from a failure."""
        log = self._log
        if not log.columns:
            return np.zeros(len(numbers), bool)
        goes_on = log.lineage(numbers, self._depth)[:, 0] >= log.oldest
        for key, kept in self.observations(numbers).items():
            goes_on &= (log.read(*kept) == seen[key]).reshape(len(numbers), -1).all(1)
        return goes_on
