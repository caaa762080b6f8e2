"""Between the toolkit's flat columns and the TensorDicts that a TorchRL policy reads and writes."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import one_hot

from toolkit.errors import InputError
from toolkit.spaces import Spaces, choice_counts


class _ActionPart(NamedTuple):
    key: Any
    shape: torch.Size
    dtype: torch.dtype
    columns: list[int]  # its places in an action row
    one_hot: list[int] | None  # the sizes of its one-hot codes, if the policy gives those


class PolicyKeys:
    """Learnt from `written`, the entries that a policy wrote for a trial batch.

    An entry `("next", key)` is recurrent state, which comes back as `key` at the following step.
    """

    def __init__(self, spaces: Spaces, written: Mapping[Any, Tensor], also_read: list[Any]) -> None:
        self._row_dtype = getattr(torch, spaces.action_dtype.name)
        self._parts = _action_parts(spaces, written)
        self.action_keys = [part.key for part in self._parts]
        self._order = [place for part in self._parts for place in part.columns]
        rest = {key: value for key, value in written.items() if all(key != p.key for p in self._parts)}
        self._state = {key: value[0].detach().cpu() for key, value in rest.items() if _is_next(key)}
        self._state |= {key: value[0].detach().cpu() for key, value in rest.items() if key in also_read}
        self.extras = [key for key in rest if key not in self._state]
        self.state_keys = [_now(key) for key in self._state]
        self.state_size = sum(example.numel() for example in self._state.values())

    def rows(self, data: TensorDict) -> Tensor:
        """The action rows in what the policy wrote."""
        columns = []
        for part in self._parts:
            flat = data.get(part.key).reshape(-1, part.shape.numel())
            if part.one_hot:
                flat = torch.stack([code.float().argmax(1) for code in flat.split(part.one_hot, 1)], 1)
            columns.append(flat.to(self._row_dtype))
        joined = torch.cat(columns, 1)
        if self._order == sorted(self._order):
            return joined
        return torch.stack([joined[:, self._order.index(place)] for place in range(len(self._order))], 1)

    def actions(self, rows: Tensor) -> dict[Any, Tensor]:
        """Action rows as the policy would have written them."""
        entries = {}
        for part in self._parts:
            flat = rows if part.columns == list(range(rows.shape[-1])) else rows[..., part.columns]
            if part.one_hot:
                codes = zip(flat.long().unbind(-1), part.one_hot, strict=True)
                flat = torch.cat([one_hot(index, size) for index, size in codes], -1)
            entries[part.key] = flat.to(part.dtype).reshape((*rows.shape[:-1], *part.shape))
        return entries

    def flat_state(self, data: TensorDict) -> Tensor:
        return torch.cat([data.get(key).reshape(-1, x.numel()).float() for key, x in self._state.items()], 1)

    def state(self, flat: Tensor) -> dict[Any, Tensor]:
        pieces = flat.split([example.numel() for example in self._state.values()], -1)
        return {
            _now(key): piece.to(example.dtype).reshape((*flat.shape[:-1], *example.shape))
            for (key, example), piece in zip(self._state.items(), pieces, strict=True)
        }


def _is_next(key: Any) -> bool:
    return isinstance(key, tuple) and key[0] == "next"


def _now(key: Any) -> Any:
    return (key[1] if len(key) == 2 else key[1:]) if _is_next(key) else key


def _action_parts(spaces: Spaces, written: Mapping[Any, Tensor]) -> list[_ActionPart]:
    if "action" in written:
        choices = [] if spaces.continuous else spaces.choices
        return [_part("action", written["action"], list(range(spaces.action_width)), choices)]
    parts, choice, value = [], itertools.count(), itertools.count(len(spaces.choices))
    for path, space in spaces.action_parts:
        names = tuple(map(str, path))
        keys = [("action", *names), names[0] if len(names) == 1 else names]
        if (key := next((key for key in keys if key in written), None)) is None:
            wanted = f"'action' or {keys[0]}" if path else "'action'"
            raise InputError(f"The policy must write {wanted}, and it writes {list(written)}.")
        columns = [next(value if isinstance(space, Box) else choice) for _ in range(math.prod(space.shape))]
        parts.append(_part(key, written[key], columns, choice_counts(space)))
    return parts


def _part(key: Any, example: Tensor, columns: list[int], choices: list[int]) -> _ActionPart:
    shape = example.shape[1:]
    is_one_hot = shape.numel() != len(columns) and shape.numel() == sum(choices)
    if not is_one_hot and shape.numel() != len(columns):
        also = f", or {sum(choices)} as one-hot codes" if choices else ""
        raise InputError(
            f"The policy's {key!r} has shape {tuple(shape)}, but the env takes {len(columns)} numbers{also}."
        )
    if choices and not is_one_hot and example.is_floating_point() and (example != example.round()).any():
        raise InputError(f"The policy's {key!r} is continuous, but the env's actions are discrete.")
    return _ActionPart(key, shape, example.dtype, columns, choices if is_one_hot else None)
