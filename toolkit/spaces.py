"""How an env's spaces map to the tensors that networks and batches hold.

Each leaf of an observation is one named array. An action is one row: the index of every discrete choice,
then every continuous value.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from toolkit.errors import InputError

Path = tuple[str | int, ...]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Leaf:
    key: str
    path: Path
    kind: Literal["vector", "image", "discrete"]
    space: Any
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.space.shape)

    def pick(self, observation: Any) -> Any:
        for part in self.path:
            observation = observation[part]
        return observation


class Spaces:
    """An env's observation and action spaces, with their layout as tensors."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.leaves = [_observation_leaf(path, space) for path, space in _leaves(observation_space)]
        if not isinstance(action_space, spaces.Box | spaces.Discrete):
            raise InputError(f"The action space {action_space} is not supported. Use Box or Discrete.")
        is_box = isinstance(action_space, spaces.Box)
        self.choices: list[int] = [] if is_box else choice_counts(action_space)
        self.continuous = math.prod(action_space.shape or ()) if is_box else 0
        self.action_width = len(self.choices) + self.continuous
        self.action_dtype = np.dtype(np.float32 if self.continuous else np.int64)
        self.output_width = sum(self.choices) + self.continuous

    @property
    def frame_bytes(self) -> int:
        """About how much one step takes in a batch, which holds the observations before and after it."""
        return 2 * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves) + 64

    def empty_observations(self, *batch: int) -> Arrays:
        return {leaf.key: np.zeros((*batch, *leaf.shape), leaf.dtype) for leaf in self.leaves}

    def check_observation(self, observation: Any) -> None:
        """NumPy would broadcast a wrong shape into a batch without a word."""
        for leaf in self.leaves:
            try:
                shape = np.shape(leaf.pick(observation))
            except (KeyError, IndexError, TypeError, ValueError):
                raise InputError(
                    f"{leaf.key} is missing, or is not an array of shape {leaf.shape}."
                ) from None
            if shape != leaf.shape:
                raise InputError(f"{leaf.key} has shape {shape}, but its space has shape {leaf.shape}.")

    def write_observation(self, observation: Any, into: Arrays, row: int) -> None:
        for leaf in self.leaves:
            into[leaf.key][row] = leaf.pick(observation)

    def env_actions(self, rows: np.ndarray) -> Any:
        """One legal action for each row. The rows stay unclipped, because the loss needs their density."""
        space: Any = self.action_space
        if not self.continuous:
            return (rows[:, 0] + space.start).tolist()
        values = rows.reshape(-1, *space.shape)
        if space.dtype.kind != "f":
            values = np.rint(values)
        return np.minimum(np.maximum(values, space.low), space.high).astype(space.dtype)

    def describe(self) -> dict[str, Any]:
        """Plain data from which `from_description` rebuilds these spaces with no env."""
        return {"observation": _describe(self.observation_space), "action": _describe(self.action_space)}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Spaces":
        return cls(_rebuild(description["observation"]), _rebuild(description["action"]))

    def fits(self, other: "Spaces", unread: tuple[str, ...] = ()) -> bool:
        """Whether a network built for `other`, which does not look at the keys `unread`, can act here."""
        mine, theirs = (
            [(x.key, x.kind, x.shape, getattr(x.space, "n", 0)) for x in s.leaves if x.key not in unread]
            for s in (self, other)
        )
        return mine == theirs and (self.choices, self.continuous) == (other.choices, other.continuous)


def choice_counts(space: Any) -> list[int]:
    return [int(space.n)]


def _leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, child in children:
            yield from _leaves(child, (*path, name))
    else:
        yield path, space


def _observation_leaf(path: Path, space: spaces.Space) -> Leaf:
    key = "/".join(["observation", *map(str, path)])
    if isinstance(space, spaces.Discrete):
        return Leaf(key, path, "discrete", space, np.dtype(np.int64))
    if not isinstance(space, spaces.Box):
        raise InputError(f"{key} is a {type(space).__name__} space. Use Box or Discrete, or a Dict of them.")
    if space.dtype == np.uint8 and len(space.shape) == 3:
        return Leaf(key, path, "image", space, np.dtype(np.uint8))
    return Leaf(key, path, "vector", space, np.dtype(np.float32))


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {name: _describe(child) for name, child in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [_describe(child) for child in space]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    low, high = ((b.flat[0] if (b == b.flat[0]).all() else b).tolist() for b in (space.low, space.high))
    shape = [int(size) for size in space.shape]
    return {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": space.dtype.name}


def _rebuild(data: dict[str, Any]) -> spaces.Space:
    if data["type"] == "Dict":
        return spaces.Dict([(name, _rebuild(child)) for name, child in data["spaces"].items()])
    if data["type"] == "Tuple":
        return spaces.Tuple(_rebuild(child) for child in data["spaces"])
    if data["type"] == "Discrete":
        return spaces.Discrete(data["n"], start=data["start"])
    low, high = (np.full(data["shape"], data[bound], data["dtype"]) for bound in ("low", "high"))
    return spaces.Box(low, high, dtype=data["dtype"])
