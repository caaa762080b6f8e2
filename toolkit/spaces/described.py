"""Gymnasium's spaces as plain data, and back."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

_LONGEST_LIST = 1_000


def describe_space(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {name: describe_space(child) for name, child in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(child) for child in space]}
    if isinstance(space, spaces.Discrete):
        return {
            "type": "Discrete",
            "n": int(space.n),
            "start": int(space.start),
            "dtype": np.dtype(space.dtype).name,
        }
    if isinstance(space, spaces.MultiDiscrete):
        options = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **options, "dtype": np.dtype(space.dtype).name}
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        return {"type": "Ignored"}
    shape = [int(size) for size in space.shape]
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": shape[0] if isinstance(space.n, int) else shape}
    low, high = _compact(space.low), _compact(space.high)
    return {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": np.dtype(space.dtype).name}


def _compact(bound: np.ndarray) -> Any:
    """Without the axes along which it does not vary. A large one is a tensor, which loads far faster."""
    for axis in range(bound.ndim):
        if (bound == (first := bound.take([0], axis))).all():
            bound = first
    if bound.size > _LONGEST_LIST:
        return torch.from_numpy(bound.copy())
    return bound.item() if bound.size == 1 else bound.tolist()


def rebuild_space(data: dict[str, Any]) -> spaces.Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(name, rebuild_space(child)) for name, child in data["spaces"].items()])
        case "Tuple":
            return spaces.Tuple(rebuild_space(child) for child in data["spaces"])
        case "Discrete":
            typed = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}
            return spaces.Discrete(data["n"], start=data["start"], **typed)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
        case "Box":
            low, high = (
                np.full(data["shape"], np.asarray(data[bound], data["dtype"])) for bound in ("low", "high")
            )
            return spaces.Box(low, high, dtype=data["dtype"])
    return spaces.Space()
