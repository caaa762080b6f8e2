"""The tensors and Python values that a function can reach.

A trace freezes every Python value that it reads. Watching them shows when a graph would be wrong.
"""

import dis
import functools
import operator
import random
import sys
import types
from collections import ChainMap, Counter, deque
from collections.abc import Callable, Collection, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from toolkit.config.groups import Group

_LIBRARIES = {"torch", "torchrl", "tensordict", "gymnasium", "numpy", *sys.stdlib_module_names}
_SCALARS = (bool, int, float, str, type(None), np.generic)
_MOST_ITEMS = 10_000


class Opaque:
    """Marks an object whose insides are no part of any function's state."""


class _Watch(IntEnum):
    NONE = 0
    TENSORS = 1  # and floats, in objects whose structure is settled: each look costs time at every update
    ALL = 2


class Change(NamedTuple):
    name: str
    before: Any
    now: Any

    @property
    def fills_a_gap(self) -> bool:
        """As when something is made on first use."""
        return self.before is None and self.now is not None


class Closure:
    """A view of all that `function` reaches, as it is now. `unwatched` are (id of a dict, key) pairs."""

    def __init__(self, function: Callable[..., Any], unwatched: Collection[tuple[int, Any]] = ()) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.names: dict[int, str] = {}
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._slot_names: list[str] = []
        self._probes: list[tuple[str, Callable[[], Any], Any]] = []
        self._tables: list[tuple[str, dict[Any, Any], int]] = []
        self._references: Counter[int] = Counter()
        self._walk(function, unwatched)
        self._addresses, self._generators = self._read_addresses(), _generators()

    def has_left_generators(self) -> bool:
        """Whether nothing has drawn from NumPy's or Python's global generator since this view was made."""
        return _generators() == self._generators

    def changes(self) -> list[Change]:
        """What has been given another value since this view was made, or since the last call."""
        try:
            values = list(map(operator.getitem, self._holders, self._keys))
        except LookupError:
            return [Change("an entry of a list or dict", None, None)]
        found = [Change(name, was, None) for name, read, was in self._probes if read() != was]
        found += [Change(name, None, table) for name, table, size in self._tables if len(table) != size]
        if not all(map(operator.is_, values, self._values)):
            slots = zip(self._slot_names, self._values, values, strict=True)
            found += [Change(name, was, now) for name, was, now in slots if not _is_same(was, now)]
            self._values = values
        if (addresses := self._read_addresses()) != self._addresses:
            moved = zip(self.tensors, addresses, self._addresses, strict=True)
            found += [
                Change(f"{self.names[key]}.data or .requires_grad", None, None)
                for key, a, b in moved
                if a != b
            ]
        return found

    def follow(self, change: Change) -> bool:
        """Accept a tensor in place of a like one that nothing else here refers to."""
        _, old, new = change
        if not (isinstance(old, Tensor) and isinstance(new, Tensor) and self._references[id(old)] == 1):
            return False
        if any(getattr(old, a) != getattr(new, a) for a in ("shape", "dtype", "device")):
            return False
        del self.tensors[id(old)]
        self.tensors[id(new)], self.names[id(new)], self._references[id(new)] = new, change.name, 1
        self._addresses = self._read_addresses()
        return old.stride() == new.stride()

    def checkpoint(self) -> Callable[[], None]:
        """A function that gives every tensor, and torch's generators, their present values back."""
        kept = [(tensor.detach(), tensor.detach().clone()) for tensor in self.tensors.values()]
        cards = {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}
        generator, on_cards = torch.get_rng_state(), {card: torch.cuda.get_rng_state(card) for card in cards}

        def restore() -> None:
            for tensor, copy in kept:
                if not torch.equal(tensor, copy):  # some, such as expanded ones, cannot be written
                    tensor.copy_(copy)
            torch.set_rng_state(generator)
            for card, state in on_cards.items():
                torch.cuda.set_rng_state(state, card)

        return restore

    def _read_addresses(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self.tensors.values()]

    def _walk(self, root: Any, unwatched: Collection[tuple[int, Any]]) -> None:
        seen, waiting = {}, deque([("", root, _Watch.ALL)])  # breadth first, for the shortest names
        while waiting:
            name, thing, watch = waiting.popleft()
            self._references[id(thing)] += bool(watch)
            if (id(thing), watch) in seen or isinstance(thing, (*_SCALARS, Opaque, Group, types.ModuleType)):
                continue
            seen[id(thing), watch] = thing
            if isinstance(thing, Tensor):
                if not (nn.parameter.is_lazy(thing) or thing.is_meta or thing.is_sparse):
                    self.tensors[id(thing)] = thing
                    self.names.setdefault(id(thing), name.lstrip("."))
                continue
            if watch and not isinstance(thing, dict | list | tuple | set | np.ndarray):
                is_settled = _is_toolkits(type(thing)) or type(thing).__module__.startswith(
                    "torch.nn.modules"
                )
                watch = _Watch.TENSORS if is_settled else _Watch.ALL
            if watch == _Watch.ALL and (read := _probe(thing)):
                self._probes.append((name.lstrip("."), read, read()))
            elif watch == _Watch.ALL and isinstance(thing, dict):
                self._tables.append((name.lstrip("."), thing, len(thing)))
            for label, holder, key, is_state in _slots(thing):
                value, own = (
                    holder[key],
                    watch if is_state and (id(holder), key) not in unwatched else _Watch.NONE,
                )
                may_move = isinstance(value, Tensor | float) or label == ".training"
                if (own == _Watch.ALL or (own and may_move)) and not isinstance(holder, tuple):
                    self._holders.append(holder)
                    self._keys.append(key)
                    self._values.append(value)
                    self._slot_names.append((name + label).lstrip("."))
                waiting.append((name + label, value, own))


def _generators() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (isinstance(before, _SCALARS) and isinstance(now, _SCALARS) and before == now)


def _probe(thing: Any) -> Callable[[], Any] | None:
    """A function that reads what can change in `thing` while every slot stays as it is."""
    if isinstance(thing, list | deque | set):
        return thing.__len__
    if isinstance(thing, TensorDictBase) and not isinstance(thing, nn.Module):
        return lambda: list(map(id, thing.values(True, True)))
    if isinstance(thing, np.ndarray) and thing.size <= _MOST_ITEMS:
        return thing.tobytes
    if isinstance(thing, np.random.Generator):
        return lambda: repr(thing.bit_generator.state)
    if isinstance(thing, random.Random):
        return thing.getstate
    return object if isinstance(thing, Iterator) and not hasattr(thing, "write") else None  # never equal


def _is_library(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


class _Cells:
    def __init__(self, cells: Any) -> None:
        self._cells = cells

    def __getitem__(self, index: int) -> Any:
        try:
            return self._cells[index].cell_contents
        except ValueError:  # not yet assigned
            return None


class _Attributes:
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)


def _slots(thing: Any) -> Iterator[tuple[str, Any, Any, bool]]:
    """(label, holder, key, whether a change there matters) for each thing that `thing` refers to."""
    if isinstance(thing, types.FunctionType):
        cells = _Cells(thing.__closure__)
        yield from ((f".{name}", cells, i, True) for i, name in enumerate(thing.__code__.co_freevars))
        if not (_is_library(thing) or _is_toolkits(thing)):
            names = (name for name in _names_in(thing.__code__) if name in thing.__globals__)
            yield from ((f".{name}", thing.__globals__, name, True) for name in names)
            yield "", (thing.__defaults__,), 0, True
    elif isinstance(thing, types.MethodType):
        yield from (("", (thing.__self__, thing.__func__), index, True) for index in range(2))
    elif isinstance(thing, functools.partial):
        yield from (("", (thing.func, thing.args, thing.keywords), index, True) for index in range(3))
    elif isinstance(thing, TensorDictBase):
        leaves = dict(thing.items(True, True))
        yield from (
            (f".{key if isinstance(key, str) else '.'.join(key)}", leaves, key, False) for key in leaves
        )
    elif isinstance(thing, dict):
        keys = list(thing)[:_MOST_ITEMS]
        yield from (
            (f".{key if isinstance(key, str) else i}", thing, key, True) for i, key in enumerate(keys)
        )
    elif isinstance(thing, list | tuple | deque):
        yield from ((f".{index}", thing, index, True) for index in range(min(len(thing), _MOST_ITEMS)))
    elif isinstance(thing, type):
        if not (_is_library(thing) or _is_toolkits(thing)):
            yield from ((f".{name}", vars(thing), name, True) for name in vars(thing) if name[:1] != "_")
    elif isinstance(getattr(thing, "__dict__", None), dict):
        yield from _attributes(thing)
    elif not _is_library(type(thing)):
        names = (name for owner in type(thing).__mro__ for name in vars(owner).get("__slots__", ()))
        yield from ((f".{name}", _Attributes(thing), name, True) for name in names)


def _attributes(thing: Any) -> Iterator[tuple[str, Any, Any, bool]]:
    kind, own = type(thing), vars(thing)
    if kind.__module__.partition(".")[0] in {"gymnasium", *sys.stdlib_module_names} - {"types", "argparse"}:
        return  # spaces, locks, loggers and the like
    for name, value in list(own.items()):
        if name in ("_parameters", "_buffers", "_modules"):
            yield "", own, name, True
        elif not (name[:1] == "_" and _is_empty(value)):
            # Libraries keep their caches under private names.
            yield f".{name}", own, name, name[:1] != "_" or not (_is_library(kind) or name == "_cache")
    for owner in kind.__mro__:  # the user's own methods, and defaults that an instance may come to hide
        if not (_is_library(owner) or _is_toolkits(owner)):
            both = ChainMap(own, vars(owner))  # type: ignore[arg-type]
            names = (name for name in vars(owner) if name not in own and not name.startswith("_abc"))
            yield from ((f".{n}", both, n, True) for n in names if n[:2] != "__" or n == "__call__")


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | set) and not value


def _is_toolkits(thing: Any) -> bool:
    module = str(thing.__module__)
    return module.startswith("toolkit.") and not module.startswith("toolkit.recipes")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from {op.argval: None for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
