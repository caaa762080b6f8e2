"""The values that a checkpoint can hold."""

from collections import OrderedDict
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from toolkit.errors import InputError

_PLAIN = (type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device)


def storable(state: Any, name: str, copy: bool = True) -> Any:
    """`state` in the types that `read_checkpoint` accepts. With `copy`, later training cannot change it.

    NumPy's arrays become tensors, and its scalars Python's. `name` says where `state` is, for a refusal.
    """
    if type(state) in _PLAIN and not (type(state) is int and state.bit_length() > 2_000):
        return state
    if isinstance(state, np.generic):
        return storable(state.item(), name)
    if isinstance(state, np.ndarray) and state.dtype.kind in "biufc":
        return torch.from_numpy(state.copy())
    if isinstance(state, torch.Tensor):
        return state.detach().as_subclass(torch.Tensor).to("cpu", copy=copy)
    if type(state) is bytes and state:  # an empty one is pickled as a call, which loading refuses
        return state
    if isinstance(state, Mapping):
        items = {storable(k, name): storable(v, f"{name}.{k}", copy) for k, v in state.items()}
        if not hasattr(state, "_metadata"):
            return items
        kept = OrderedDict(items)  # TensorDicts and modules keep their shapes and versions there
        vars(kept)["_metadata"] = storable(state._metadata, name)
        return kept
    for plain, exact in ((str, str.__str__), (float, float.__float__)):  # such as an enum's members
        if isinstance(state, plain):
            return exact(state)  # type: ignore[arg-type]
    if isinstance(state, Enum) and isinstance(state, int):
        return int(state)
    for kind in (list, tuple, set):
        if isinstance(state, kind):
            return kind(storable(item, name, copy) for item in state)
    raise InputError(
        f"{name} holds a {type(state).__name__}, which a checkpoint cannot. It can hold "
        "tensors, arrays, numbers and text, in dicts, lists and tuples."
    )


def require_finite(state: Any, may_be_infinite: bool) -> None:
    for leaf in tree_leaves(state):
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        if is_float and (leaf.isnan().any() if may_be_infinite else not leaf.isfinite().all()):
            raise FloatingPointError(
                "The weights or the optimiser's state are NaN or infinite. Try a lower --lr."
            )


def as_numpy(state: Any) -> Any:
    """Undo `storable` for nested dicts and lists that held NumPy arrays."""
    if isinstance(state, list | tuple):
        return type(state)(map(as_numpy, state))
    if isinstance(state, Mapping):
        return {key: as_numpy(value) for key, value in state.items()}
    return state.numpy() if isinstance(state, torch.Tensor) else state
