"""How an env's spaces map to the tensors that networks and batches hold.

Each leaf of an observation is one named array. An action is one row: the index of every discrete choice,
then every continuous value. A mask is one row with an entry for each option of each choice.
"""

import copy
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from gymnasium import spaces

from toolkit.errors import InputError, suggest
from toolkit.spaces.described import describe_space, rebuild_space

Path = tuple[str | int, ...]
Arrays = dict[str, np.ndarray]
_NO_BOUND = 1e18  # its square is the most that float32 holds
MASK = "action_mask"
FEATURES = "features"  # what an encoder or a core that several networks share makes of an observation
ACHIEVED, DESIRED = ("observation", "achieved_goal"), ("observation", "desired_goal")  # of a goal env
_MOST_NUMBERS = {"observation": 100_000_000, "action": 10_000_000}
_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    key: str
    path: Path
    kind: Literal["vector", "image", "discrete", "features"]  # the last are read as they are
    space: Any
    dtype: np.dtype
    is_standardized: bool = False  # an image that reaches networks as floats, from the agent's normaliser

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.space.shape)

    @property
    def module_name(self) -> str:
        """Its key, as a name in a `state_dict`, where a dot would begin another module."""
        return self.key.replace("%", "%25").replace(".", "%2E")

    def pick(self, observation: Any) -> Any:
        for part in self.path:
            observation = observation[part]
        return observation

    def read(self, observation: Any, *batch: int) -> np.ndarray:
        """This leaf's part. NumPy would broadcast a wrong shape, and cut off fractions, without a word."""
        try:
            value = self.pick(observation) if self.path else observation
            value = value if type(value) is np.ndarray else np.asarray(value)
        except (KeyError, IndexError, TypeError, ValueError):
            raise InputError(f"{self.key} is missing, or is not an array of shape {self.shape}.") from None
        if value.shape != (shape := batch + self.shape):
            raise InputError(f"{self.key} has shape {value.shape}, but its space has shape {shape}.")
        if value.dtype != self.dtype:
            if value.dtype.kind not in "biuf":
                raise InputError(f"{self.key} must hold numbers, and holds {value.ravel()[:3].tolist()}.")
            if self.kind != "vector" and (value != value.astype(self.dtype)).any():
                raise InputError(
                    f"{self.key} has {value.dtype} values that its space, {self.space}, cannot hold."
                )
        return value


class Spaces:
    """An env's observation and action spaces, with their layout as tensors.

    Keys are paths in the observation, such as `state/position`. `masked` says that the env gives masks.
    `own_keys` says that it is a TorchRL env, whose keys a TorchRL policy should find as they are.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        ignore_keys: Sequence[str] = (),
        masked: bool = False,
        own_keys: bool = False,
    ) -> None:
        self._own_keys = own_keys
        self.observation_space, self.action_space = observation_space, action_space
        self._ignore_keys = list(ignore_keys)
        found = list(_leaves(observation_space))
        self.mask_in_observation = any(path[:1] == (MASK,) for path, _ in found)
        ignored = _under(ignore_keys, [path for path, _ in found], "--ignore-keys")
        self.leaves = [_leaf(p, space) for p, space in found if p not in ignored and p[:1] != (MASK,)]
        if not self.leaves:
            raise InputError("No part of the observation is left to learn from. Check --ignore-keys.")
        self.discrete_ranges = {
            leaf.key: (
                leaf.space.start,
                leaf.space.start + getattr(leaf.space, "nvec", getattr(leaf.space, "n", 0)) - 1,
            )
            for leaf in self.leaves
            if leaf.kind == "discrete"
        }
        self.action_parts: list[tuple[Path, Any]] = list(_leaves(action_space))
        for _, part in self.action_parts:
            if not isinstance(part, (spaces.Box, *_DISCRETE)):
                raise InputError(f"Actions cannot be a {type(part).__name__}. Use Box or discrete spaces.")
        for name, parts in (
            ("observation", [x.space for x in self.leaves]),
            ("action", [p for _, p in self.action_parts]),
        ):
            if (size := sum(map(_size, parts))) > (most := _MOST_NUMBERS[name]):
                raise InputError(
                    f"The env's {name} space takes {size:,} numbers, counting each option of a discrete "
                    f"value, and {most:,} is the most. Wrap the env to give a smaller one, or a Box."
                )
        self.choices = [count for _, part in self.action_parts for count in choice_counts(part)]
        self.continuous = sum(math.prod(p.shape) for _, p in self.action_parts if isinstance(p, spaces.Box))
        self.masked = bool(self.choices) and (masked or self.mask_in_observation)
        self.action_width = len(self.choices) + self.continuous
        self.action_dtype = np.dtype(np.float32 if self.continuous else np.int64)
        self.output_width = sum(self.choices) + self.continuous
        self._is_plain_choice = isinstance(action_space, spaces.Discrete) and not action_space.start
        self._first_options = np.cumsum([0, *self.choices[:-1]])

    @property
    def keys(self) -> list[Any]:
        """Where a `TensorDictAgent`'s policy and batches have each part of an observation.

        That is `"observation"`, or for a Dict or Tuple `("observation", "position")` and so on.
        """
        return [self._nested_key(leaf) for leaf in self.leaves]

    def _nested_key(self, leaf: Leaf) -> Any:
        if leaf.key == FEATURES:
            return FEATURES
        path = tuple(map(str, leaf.path))
        if not self._own_keys:
            path = ("observation", *path)
        return path if len(path) > 1 else path[0]

    def with_leaves(self, leaves: Sequence[Leaf]) -> Self:
        """The same actions, for a network that reads these inputs."""
        spaces = copy.copy(self)
        spaces.leaves = list(leaves)
        return spaces

    @property
    def width(self) -> int:
        """How many numbers an observation has."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @functools.cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of each continuous action. A huge bound is meant as none."""
        boxes = [part for _, part in self.action_parts if isinstance(part, spaces.Box)]
        low, high = ([v for box in boxes for v in getattr(box, side).flat] for side in ("low", "high"))
        sides = np.array([low, high], np.float64)
        sides = np.where(abs(sides) < _NO_BOUND, sides, np.copysign(np.inf, sides)).astype(np.float32)
        return sides[0], sides[1]

    @property
    def bounds(self) -> dict[str, torch.Tensor]:
        """`low` and `high` of the continuous actions, as one row each, for a `TanhNormal` or the like."""
        low, high = self.limits
        if self.choices or not (np.isfinite([low, high]).all() and (low < high).all()):
            raise self._unfit("continuous actions between finite bounds")
        return {"low": torch.tensor(low), "high": torch.tensor(high)}

    @property
    def options(self) -> int:
        """How many actions there are, if an action is one discrete choice."""
        if self.continuous or len(self.choices) != 1:
            raise self._unfit("one discrete choice as its action")
        return self.choices[0]

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.leaves)

    def _unfit(self, needed: str) -> InputError:
        is_bounded = not self.choices and np.isfinite(self.limits).all() and np.less(*self.limits).all()
        is_choice = len(self.choices) == 1 and not self.continuous
        fitting = "sac, td3 or ppo" if is_bounded else "dqn, sac or ppo" if is_choice else "ppo"
        return InputError(f"This recipe needs {needed}, and the env has {self.action_space}. Use {fitting}.")

    @property
    def action_spec(self) -> Any:
        """TorchRL's spec of an action: an index, a row of indices, or a row of continuous values."""
        from torchrl import data

        if self.choices and self.continuous:
            raise InputError(f"No one spec covers both choices and values, as in {self.action_space}.")
        if self.continuous:
            return data.Bounded(*map(torch.tensor, self.limits), (self.continuous,))
        return data.MultiCategorical(self.choices) if self.choices[1:] else data.Categorical(self.choices[0])

    @property
    def frame_bytes(self) -> int:
        """About how much one step takes in a batch, which holds the observations before and after it."""
        return 2 * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves) + 64

    def leaves_under(self, keys: Sequence[str], flag: str) -> list[Leaf]:
        paths = _under(keys, [leaf.path for leaf in self.leaves], flag)
        return [leaf for leaf in self.leaves if leaf.path in paths]

    def empty_observations(self, *batch: int) -> Arrays:
        arrays = {leaf.key: np.zeros((*batch, *leaf.shape), leaf.dtype) for leaf in self.leaves}
        for key, (low, high) in self.discrete_ranges.items():
            arrays[key][...] = np.clip(0, low, high)
        return arrays | {MASK: np.ones((*batch, sum(self.choices)), bool)} if self.masked else arrays

    def check_observation(self, observation: Any, leaves: Sequence[Leaf] | None = None) -> None:
        """NumPy would broadcast a wrong shape into a batch without a word."""
        for leaf in self.leaves if leaves is None else leaves:
            value = leaf.read(observation)
            low, high = self.discrete_ranges.get(leaf.key, (None, None))
            if low is not None and ((value < low) | (value > high)).any():
                raise InputError(f"{leaf.key} is {value}, which is outside its space, {leaf.space}.")

    def write_observation(self, observation: Any, into: Arrays, row: int) -> None:
        for leaf in self.leaves:
            into[leaf.key][row] = leaf.read(observation)

    def mask_row(self, mask: Any) -> np.ndarray:
        """A mask as one row. It may come flat already, or nested as the action space is."""
        row = _flat_mask(mask, self.action_space)
        if len(row) != sum(self.choices):
            raise InputError(
                f"The action mask has {len(row)} entries, but the actions have {sum(self.choices)}."
            )
        return row

    def allows_an_action(self, masks: np.ndarray) -> np.ndarray:
        """For each row of masks, whether every choice has an option."""
        return np.asarray(np.logical_or.reduceat(masks, self._first_options, axis=-1).all(-1))

    def env_actions(self, rows: np.ndarray) -> Any:
        """One legal action for each row. The rows stay unclipped, because the loss needs their density."""
        if self._is_plain_choice:
            return rows[:, 0].tolist()
        columns = self.action_columns(rows)
        if () in columns:
            return columns[()]
        return [_nested(self.action_space, (), columns, row) for row in range(len(rows))]

    def vector_actions(self, rows: np.ndarray) -> Any:
        """The same as a vector env takes them: an array for each leaf, nested as the action space is."""
        if self._is_plain_choice:
            return rows[:, 0].astype(self.action_space.dtype)
        columns = self.action_columns(rows)
        arrays = {path: [np.asarray(columns[path], part.dtype)] for path, part in self.action_parts}
        return _nested(self.action_space, (), arrays, 0)

    def action_columns(self, rows: np.ndarray) -> dict[Path, Any]:
        """For each leaf of the action space, its value in each row."""
        columns, choice, value = {}, 0, len(self.choices)
        for path, part in self.action_parts:
            width = math.prod(part.shape)
            if isinstance(part, spaces.Box):
                columns[path] = _clipped(rows[:, value : value + width], part)
                value += width
            else:
                picked = rows[:, choice : choice + width].astype(np.int64).reshape(-1, *part.shape)
                picked = (picked + getattr(part, "start", 0)).astype(part.dtype)
                columns[path] = picked if part.shape else picked.tolist()
                choice += width
        return columns

    def describe(self) -> dict[str, Any]:
        """Plain data from which `from_description` rebuilds these spaces with no env."""
        both = {
            "observation": describe_space(self.observation_space),
            "action": describe_space(self.action_space),
        }
        return both | {"ignore_keys": self._ignore_keys, "masked": self.masked, "own_keys": self._own_keys}

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "Spaces":
        return cls(
            rebuild_space(data["observation"]),
            rebuild_space(data["action"]),
            data["ignore_keys"],
            data["masked"],
            data["own_keys"],
        )

    def fits(self, other: "Spaces", unread: tuple[str, ...] = ()) -> bool:
        """Whether a network built for `other`, which does not look at the keys `unread`, can act here."""

        def layout(own: Spaces) -> tuple[Any, ...]:
            leaves = (leaf for leaf in own.leaves if leaf.key not in unread)
            inputs = [(leaf.key, leaf.kind, leaf.shape, choice_counts(leaf.space)) for leaf in leaves]
            return inputs, own.choices, own.continuous, own.masked

        return layout(self) == layout(other)


def choice_counts(space: Any) -> list[int]:
    """How many options each discrete choice in a leaf space has."""
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.flatten().tolist()
    return [int(space.n)] if isinstance(space, spaces.Discrete) else []


def is_image(space: Any) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    return len(space.shape) in (3, 4) or (len(space.shape) == 2 and min(space.shape) >= 16)


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] < shape[-3]


def has_key(space: spaces.Space, key: str) -> bool:
    return any(_is_under(path, key) for path, _ in _leaves(space))


def _is_under(path: Path, key: str) -> bool:
    return f"{_name(path)}/".startswith(f"{key}/")


def _size(space: Any) -> int:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return sum(choice_counts(space))
    return math.prod(space.shape)


def _children(space: Any) -> list[tuple[Any, Any]]:
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, child in _children(space):
            yield from _leaves(child, (*path, name.item() if isinstance(name, np.generic) else name))
    else:
        yield path, space


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _under(keys: Sequence[str], paths: list[Path], flag: str) -> set[Path]:
    matches = {key: {path for path in paths if _is_under(path, key)} for key in keys}
    for key, found in matches.items():
        if not found:
            names = [_name(path) for path in paths if path]
            has = f"It has: {', '.join(names)}." if names else "It is not a Dict or a Tuple."
            raise InputError(f"{flag}: the observation has no key {key!r}.{suggest(key, names)} {has}")
    return set().union(*matches.values())


def _leaf(path: Path, space: spaces.Space) -> Leaf:
    key = _name(("observation", *path))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Leaf(key, path, "discrete", space, np.dtype(np.int64))
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        fix = f"Leave it out with --ignore-keys {_name(path)}" if path else "Wrap the env to give numbers"
        raise InputError(f"{key} is a {type(space).__name__} space, which a network cannot read. {fix}.")
    if is_image(space):
        return Leaf(key, path, "image", space, np.dtype(np.uint8))
    return Leaf(key, path, "vector", space, np.dtype(np.float32))


def _clipped(columns: np.ndarray, space: spaces.Box) -> Any:
    values = columns.reshape(-1, *space.shape)
    if values.dtype != space.dtype:
        values = values.astype(np.float64) if np.dtype(space.dtype).kind == "f" else np.rint(values)
    values = np.minimum(np.maximum(values, space.low), space.high).astype(space.dtype)
    return values if space.shape else [np.asarray(value) for value in values]


def _nested(space: Any, path: Path, columns: dict[Path, Any], row: int) -> Any:
    if path in columns:
        return columns[path][row]
    children = {name: _nested(child, (*path, name), columns, row) for name, child in _children(space)}
    return children if isinstance(space, spaces.Dict) else tuple(children.values())


def _flat_mask(mask: Any, space: Any) -> np.ndarray:
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        parts = [_flat_mask(mask.get(name), child) for name, child in _children(space)]
    elif isinstance(mask, tuple | list) and any(part is None or not np.isscalar(part) for part in mask):
        is_tuple = isinstance(space, spaces.Tuple) and len(space) == len(mask)
        parts = [_flat_mask(part, space[i] if is_tuple else None) for i, part in enumerate(mask)]
    elif mask is None:  # this part has no mask
        return np.ones(sum(sum(choice_counts(leaf)) for _, leaf in _leaves(space)), bool)
    else:
        return np.asarray(mask, bool).reshape(-1)
    return np.concatenate(parts)
