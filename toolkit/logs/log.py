"""A log as transitions, with their true ends and final observations."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from toolkit.errors import InputError
from toolkit.logs.checking import column, decisions, observations
from toolkit.logs.files import read_arrays
from toolkit.logs.naming import reading
from toolkit.logs.tables import is_table
from toolkit.spaces import MASK, Arrays, Spaces

_NO_ENDS = (
    "it does not say where episodes end. Add terminated and truncated. In a table, a column episode does "
    "too, and --columns episode=row makes each row an episode"
)


def read_decisions(data: str, columns: Any, spaces: Spaces, with_starts: bool) -> TensorDict:
    """Observations and actions alone."""
    with reading(data):
        arrays = read_arrays(data, columns, spaces)
        rows = decisions(arrays, spaces)
        if with_starts:
            if (ends := _ends(arrays, len(rows))) is None:
                raise InputError("--core needs to know where episodes end. Add terminated and truncated.")
            rows["is_init"] = torch.from_numpy(np.append(True, np.logical_or(*ends)[:-1])[:, None])
    return rows


def read_log(data: str, columns: Any, spaces: Spaces) -> TensorDict:
    """A row for each step, episode after episode, under the keys that a collector has before `arrange`."""
    with reading(data):
        arrays = read_arrays(data, columns, spaces)
        if is_table(data) and "rewards" not in arrays:
            raise InputError("it has no column reward. Name one with --columns reward=NAME. bc needs none.")
        return _transitions(arrays, decisions(arrays, spaces), spaces)


def split_episodes(log: TensorDict, share: float) -> tuple[TensorDict, TensorDict]:
    """All but the last `share` of the episodes, and those. A single episode is not split."""
    starts = log["is_init"].flatten().nonzero().flatten().tolist()
    held = min(math.ceil(share * len(starts)), len(starts) - 1)
    cut = starts[-held] if held else len(log)
    return log[:cut], log[cut:]


def _ends(arrays: Arrays, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """`terminated` and `truncated`. `dones` is either, and `last` is a table's last row of an episode."""
    names = ("terminated", "truncated", "dones", "last")
    found = {name: _per_step(arrays, name, count) != 0 for name in names if name in arrays}
    if not found:
        return None
    terminated, truncated, dones, last = (found.get(name, np.zeros(count, bool)) for name in names)
    terminated = terminated if "terminated" in found else dones & ~truncated
    return terminated, (truncated | dones | last) & ~terminated


def _per_step(arrays: Arrays, name: str, count: int) -> np.ndarray:
    if len(values := column(arrays, name, ())) != count:
        raise InputError(f"{name} has {len(values)} rows, and the actions have {count}.")
    return values


def _transitions(arrays: Arrays, rows: TensorDict, spaces: Spaces) -> TensorDict:
    count, keys = len(rows), [leaf.key for leaf in spaces.leaves]
    rewards = _per_step(arrays, "rewards", count).astype(np.float32)
    if (ends := _ends(arrays, count)) is None:
        raise InputError(f"{_NO_ENDS}.")
    terminated, truncated = ends
    truncated[-1] = not terminated[-1]
    following = np.minimum(np.arange(count) + 1, count - 1)
    is_kept = np.ones(count, bool)
    if any(name.startswith("next_observations") for name in arrays):
        after = observations(arrays, spaces, "next_observations")
        if any(len(own) != count for own in after.values()):
            raise InputError(f"next_observations must have a row for each of the {count} actions.")
        for key in keys:  # the rows may be shuffled, or have gaps
            truncated |= (after[key] != rows[key].numpy()[following]).reshape(count, -1).any(1) & ~terminated
    else:
        after = {key: rows[key].numpy()[np.where(terminated, np.arange(count), following)] for key in keys}
        # What followed a cut is not known, so that step only gives the one before it its final observation.
        is_kept, truncated = ~truncated, truncated[following] & ~terminated
    done = terminated | truncated
    if spaces.masked:
        is_known = ~done if is_kept.all() else ~terminated
        after[MASK] = rows[MASK].numpy()[following] | ~is_known[:, None]
    signals = {"reward": rewards, "terminated": terminated, "truncated": truncated, "done": done}
    after |= {name: own[:, None] for name, own in signals.items()}
    rows["next"] = TensorDict({key: torch.from_numpy(own) for key, own in after.items()}, [count])
    if not len(rows := rows[torch.from_numpy(is_kept)]):
        raise InputError("no step has the observation that followed it. Add next_observations.")
    return rows.set("is_init", rows["next", "done"].roll(1, 0))
