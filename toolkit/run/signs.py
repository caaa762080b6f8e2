"""Figures of a batch, from which `toolkit diagnose` reads what the env pays and the agent does."""

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from toolkit.spaces import Spaces

_NEAR = 0.01  # of an action's range
_ENVS, _STEPS = 4, 16  # enough to see that a step changes the observation


def signs_of(batch: TensorDict, spaces: Spaces) -> dict[str, float]:
    """In NumPy, which is several times faster than torch on so few numbers."""
    if batch.ndim != 2 or not batch.numel() or (paid := batch.get(("next", "reward"), None)) is None:
        return {}
    mask = batch.get(("collector", "mask"), None)
    played = slice(None) if mask is None else mask.numpy(force=True).ravel()
    rewards = paid.numpy(force=True).ravel()[played].astype(float)
    if not len(rewards):
        return {}
    signs = {"reward_size": abs(rewards).mean(), "reward_square": np.square(rewards).mean()}
    if len(last := rewards[batch.get(("next", "terminated")).numpy(force=True).ravel()[played]]):
        signs["last_reward"] = last.mean()
    actions = batch.get("action", None)
    if spaces.continuous and isinstance(actions, Tensor):
        rows = actions.numpy(force=True).reshape(batch.numel(), -1)[played]
        signs["actions_at_bound"] = _share_at_one_bound(rows[:, -spaces.continuous :], spaces)
    steps = _STEPS if mask is None else 1  # the later ones may be padding
    return signs | {"observations_vary": _observations_vary(batch, spaces, steps)}


def _share_at_one_bound(actions: np.ndarray, spaces: Spaces) -> float:
    """Of the action, and the side, that has the most."""
    low, high = spaces.limits
    margin = np.nan_to_num(_NEAR * (high - low), posinf=0)
    shares = np.maximum((actions <= low + margin).mean(0), (actions >= high - margin).mean(0))
    return float((shares * (low < high)).max())


def _observations_vary(batch: TensorDict, spaces: Spaces, steps: int) -> float:
    for leaf, nested in zip(spaces.leaves, spaces.keys, strict=True):
        key = leaf.key if batch.get(leaf.key, None) is not None else nested
        before, after = (side.get(key)[:_ENVS, :steps] for side in (batch, batch.get("next")))
        if (after != before).any():
            return 1.0
    return 0.0
