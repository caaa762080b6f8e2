"""A log's arrays, checked against the spaces and laid out as a batch has them."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from toolkit.errors import InputError
from toolkit.logs.files import array_name
from toolkit.spaces import MASK, Arrays, Spaces, choice_counts

_MOST_FAR_OUT = 0.25  # of an action's values, by more than the span of its bounds


def column(arrays: Arrays, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if (array := arrays.get(name.lower())) is None:
        raise InputError(f"it has no array {name}. It has: {', '.join(arrays) or 'none'}.")
    sizes = [[size for size in own if size != 1] for own in (array.shape[1:], shape)]
    if array.dtype.kind not in "biuf" or not array.ndim or sizes[0] != sizes[1]:
        raise InputError(
            f"{name} is {array.dtype} of shape {array.shape}, and the env needs numbers of shape "
            f"({', '.join(map(str, ('rows', *shape)))}). Check --env."
        )
    array = array.reshape(len(array), *shape)
    _require_all(np.isfinite(array), name, "is NaN or infinite")
    return array


def _require_all(is_fine: np.ndarray, name: str, fault: str) -> None:
    if not is_fine.all():
        raise InputError(f"row {np.argwhere(~is_fine)[0, 0]} of {name} {fault}.")


def observations(arrays: Arrays, spaces: Spaces, whole: str) -> Arrays:
    found = {}
    for leaf in spaces.leaves:
        own = column(arrays, name := array_name(whole, leaf.path), leaf.shape)
        found[leaf.key] = own.astype(leaf.dtype, copy=False)
        low, high = spaces.discrete_ranges.get(leaf.key, (0, 255))
        if leaf.kind != "vector":
            is_within = (own == found[leaf.key]) & (own >= low) & (own <= high)
            _require_all(is_within, name, f"is outside its space, {leaf.space}")
    return found


def decisions(arrays: Arrays, spaces: Spaces) -> TensorDict:
    columns, choices, values = observations(arrays, spaces, "observations"), [], []
    for path, space in spaces.action_parts:
        own = column(arrays, name := array_name("actions", path), space.shape)
        if isinstance(space, Box):  # a log may hold what a policy asked for, before the env clipped it
            with np.errstate(over="ignore"):
                span = space.high.astype(float) - space.low
                is_far = (own < space.low - span) | (own > space.high + span)
            if own.size and is_far.mean(0).max() > _MOST_FAR_OUT:
                raise InputError(
                    f"{is_far.mean(0).max():.0%} of {name} lie far outside {space}, so they are in other "
                    "units than the env's. Convert them, or clip them if that is what the env did."
                )
            values.append(own.clip(space.low, space.high).reshape(len(own), math.prod(space.shape)))
        else:
            indices = (own - getattr(space, "start", 0)).reshape(len(own), math.prod(space.shape))
            is_legal = (indices == indices.round()) & (indices >= 0) & (indices < choice_counts(space))
            _require_all(is_legal, name, f"is not an action of {space}")
            choices.append(indices)
    counts = sorted({len(own) for own in [*columns.values(), *choices, *values]})
    if len(counts) > 1 or not counts[0]:
        raise InputError(
            f"its arrays have {' and '.join(map(str, counts))} rows. Give each one row for each step, "
            "with no final observations."
        )
    columns["action"] = np.concatenate([*choices, *values], 1).astype(spaces.action_dtype)
    if spaces.masked:
        masks = np.ones((counts[0], sum(spaces.choices)))
        for name in {MASK, f"observations/{MASK}"} & arrays.keys():
            if len(masks := column(arrays, name, masks.shape[1:])) != counts[0]:
                raise InputError(f"{name} has {len(masks)} rows, and the actions have {counts[0]}.")
        columns[MASK] = masks.astype(bool)
        places = columns["action"][:, : len(spaces.choices)].astype(int) + np.cumsum(
            [0, *spaces.choices[:-1]]
        )
        _require_all(np.take_along_axis(columns[MASK], places, 1), "actions", "is one that its mask forbids")
    return TensorDict({key: torch.from_numpy(own) for key, own in columns.items()}, counts)
