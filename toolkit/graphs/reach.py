"""Finding all that a function can read.

The walk starts at the function, and at the globals of each piece of code that runs within it. It takes every
item of a container. It takes an object's attribute if some code that ran has that name in it, and all of its
attributes if the object was at hand to code that picks them by a computed name.
"""

import dis
import functools
import gc
import pickle
import sys
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MappingProxyType, ModuleType
from types import SimpleNamespace as Namespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.graphs.refusal import NotTraced

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
CONSTANTS = (*SCALARS, range, slice, type(...), CodeType, np.dtype, torch.dtype, torch.device, torch.Size)
_PLUMBING = (type(threading.Lock()), type(threading.RLock()), type(vars(Collection)["_abc_impl"]))
# Their objects are walked like any other. Their functions and classes are taken to stay as they are.
_FRAMEWORKS = {"torch", "torchrl", "tensordict", "numpy", *sys.stdlib_module_names} - {"__main__"}
_BY_COMPUTED_NAME = {"getattr", "hasattr", "setattr", "vars", "__dict__", "__getattribute__", "attrgetter"}
WRAPPED = ("__self__", "__func__", "__wrapped__", "fget", "func", "args", "keywords")
_OF_A_MODULE = ("_parameters", "_buffers", "_modules")
_OF_A_WEIGHT = ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")
MOST_SLOTS, _MOST_BYTES = 100_000, 2**20
_IS_NATIVE = 1 << 8  # CPython's flag for a type that Python code cannot change
ABSENT: Any = type("Absent", (), {})()


class Opaque:
    """Marks an object whose insides have no effect on any function's result."""


class Slot(NamedTuple):
    """`holder[key]`, or for a field `getattr(holder, key)`."""

    name: str
    holder: Any
    key: Any
    is_field: bool = False
    is_private: bool = False  # to a framework

    def read(self) -> Any:
        try:
            return getattr(self.holder, self.key) if self.is_field else self.holder[self.key]
        except (LookupError, AttributeError, ValueError):  # the last is for an empty cell
            return ABSENT


class Sized(NamedTuple):
    """A container that may grow. `owner` is the object whose attributes it holds, if any."""

    name: str
    container: Any
    owner: Any
    is_private: bool


class Reach:
    """`ignored` are (id of a holder, key) pairs. `on_tensor` is told of each tensor as it is found."""

    def __init__(
        self,
        function: Callable[..., Any],
        ignored: Collection[tuple[int, Any]] = (),
        on_tensor: Callable[[Tensor], object] = lambda _: None,
        ran: "Reach | None" = None,
    ) -> None:
        """It starts with the code that another, `ran`, was told of."""
        self.slots: list[tuple[Slot, Any]] = []
        self.sizes: list[tuple[Sized, list[Any]]] = []
        self.probes: list[tuple[str, Callable[[], Any], Any]] = []
        self.tensors: dict[int, Tensor] = {}
        self.names: dict[int, str] = {}
        self.references: Counter[int] = Counter()
        self._ignored, self._on_tensor, self._bytes = ignored, on_tensor, 0
        self._codes: dict[int, tuple[CodeType, dict[str, Any]]] = dict(ran._codes) if ran else {}
        self._words: set[Any] = set(ran._words) if ran else set()  # names, and ids of code and open objects
        self._open: list[Any] = list(ran._open) if ran else []  # held, so that their ids stay theirs
        self._seen: dict[int, Any] = {}
        self._taken: set[tuple[int, Any]] = set()
        self._until: dict[Any, list[Slot]] = defaultdict(list)
        self._queue: deque[tuple[str, Any, bool]] = deque([("", function, False)])
        self._walk()
        for code, variables in self._codes.values():
            self._take_globals(code, variables)
        self._walk()

    def enter(self, frame: FrameType) -> bool:
        """Take in code that is about to run. Returns whether it picks attributes by computed names."""
        code = frame.f_code
        if id(code) not in self._codes:
            self._codes[id(code)] = (code, frame.f_globals)
            self._allow([id(code), *_words_in(code)])
            self._take_globals(code, frame.f_globals)
            self._walk()
        if _BY_COMPUTED_NAME.isdisjoint(code.co_names):
            return False
        self.open_all_in(frame)
        return True

    def open_all_in(self, frame: FrameType) -> None:
        words = frame.f_code.co_names
        things = [*frame.f_locals.values(), *(frame.f_globals.get(word) for word in words)]
        for _ in range(3):  # as in `getattr(self.settings.loss, name)`
            things = [thing for thing in things if attributes_of(thing) is not None and not _is_stock(thing)]
            new = [thing for thing in things if id(thing) not in self._words]
            self._open += new
            self._allow(map(id, new))
            things = [(attributes_of(thing) or {}).get(word) for thing in things for word in words]
        self._walk()

    def counts(self, sized: Sized, key: Any) -> bool:
        """Whether a new entry could be read."""
        return sized.owner is None or key in self._words or id(sized.owner) in self._words

    def add_probe(self, name: str, read: Callable[[], bytes]) -> None:
        self._spend(name, len(value := read()))
        self.probes.append((name, read, value))

    def _spend(self, name: str, size: int) -> None:
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            raise NotTraced(f"{name} is too large to watch for changes. A tensor in its place compiles")

    def _allow(self, words: Iterable[Any]) -> None:
        for word in words:
            self._words.add(word)
            for slot in self._until.pop(word, ()):
                self._take(slot)

    def _take(self, slot: Slot, *only_after: Any) -> None:
        """With `only_after`, it waits until one of those words is met."""
        if only_after and self._words.isdisjoint(only_after):
            for word in only_after:
                self._until[word].append(slot)
        elif (place := (id(slot.holder), slot.key)) not in self._taken and place not in self._ignored:
            if len(self.slots) == MOST_SLOTS:
                raise NotTraced(f"it reaches too many values to watch for changes, such as {slot.name}")
            self._taken.add(place)
            self.slots.append((slot, value := slot.read()))
            self._queue.append((slot.name, value, slot.is_private))

    def _take_globals(self, code: CodeType, variables: dict[str, Any]) -> None:
        words = _words_in(code)
        if _is_in_framework(variables.get("__name__")):
            for word in words & variables.keys():
                if _is_a_switch(variables[word]):
                    self._take(Slot(f"{variables['__name__']}.{word}", variables, word, is_private=True))
            return
        loaded = {op.argval for op in dis.get_instructions(code) if op.opname.endswith(("_GLOBAL", "_NAME"))}
        for word in (words if "globals" in loaded else loaded) & variables.keys():
            value = variables[word]
            self._take(Slot(word, variables, word))
            if isinstance(value, ModuleType) and _is_stock(value):  # as in `os.environ`
                for inner in words & vars(value).keys():
                    if not (callable(vars(value)[inner]) or _is_stock(vars(value)[inner])):
                        self._take(Slot(f"{word}.{inner}", vars(value), inner))

    def _walk(self) -> None:
        while self._queue:  # breadth first, for the shortest names
            name, thing, is_private = self._queue.popleft()
            self.references[id(thing)] += 1
            if id(thing) in self._seen or thing is ABSENT or _is_stock(thing):
                continue
            self._seen[id(thing)] = thing
            if not issubclass(type(thing), Opaque):
                self._take_contents(name, thing, is_private)
                self._take_attributes(name, thing, is_private)

    def _take_contents(self, name: str, thing: Any, is_private: bool) -> None:
        kind = type(thing)
        if issubclass(kind, (*CONSTANTS, *_PLUMBING, type, ModuleType, Namespace, threading.local)):
            return
        if issubclass(kind, Tensor):
            self._take_tensor(name, thing)
        elif issubclass(kind, dict | MappingProxyType | list | deque):
            keys = list(thing if isinstance(thing, Mapping) else range(len(thing)))
            self.sizes.append((Sized(name, thing, None, is_private), keys))
            for index, key in enumerate(keys):
                self._take(
                    Slot(dotted(name, key if type(key) is str else index), thing, key, False, is_private)
                )
        elif issubclass(kind, tuple | frozenset):
            self._queue += [(dotted(name, index), item, is_private) for index, item in enumerate(thing)]
        elif issubclass(kind, set):
            self.probes.append((name, thing.copy, thing.copy()))
            self._queue += [(name, item, is_private) for item in thing]
        elif kind is FunctionType:
            for variable, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
                self._take(Slot(variable, cell, "cell_contents", True), id(thing.__code__))
            for field in ("__defaults__", "__kwdefaults__"):
                if getattr(thing, field):
                    self._take(Slot(dotted(name, field), thing, field, True), id(thing.__code__))
        elif issubclass(kind, weakref.ref | ContextVar):
            self._take(Slot(name, _Pointer(thing), "value", True, is_private))
        elif issubclass(kind, np.ndarray):
            if thing.nbytes > _MOST_BYTES:
                self._spend(name, thing.nbytes)
            self.add_probe(name, thing.tobytes)
            self._queue += [(name, item, False) for item in thing.flat] if thing.dtype.hasobject else []
        elif any(map(_is_native, kind.__mro__[:-1])):
            self._take_native(name, thing, is_private)

    def _take_tensor(self, name: str, tensor: Tensor) -> None:
        if (inner := torch.func.debug_unwrap(tensor)) is not tensor:  # a TensorDict keeps what vmap made
            return self._queue.append((name, inner, False))
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            return
        self.tensors[id(tensor)], self.names[id(tensor)] = tensor, name
        self._on_tensor(tensor)
        for field in _OF_A_WEIGHT if tensor.requires_grad and tensor.is_leaf else ():
            self._take(Slot(dotted(name, field), tensor, field, True), "grad", "backward")

    def _take_native(self, name: str, thing: Any, is_private: bool) -> None:
        """What is written in C shows its state only by pickling it. Nothing is ever unpickled."""
        if callable(thing) or hasattr(type(thing), "__get__"):
            parts = [getattr(thing, field, None) for field in WRAPPED]
            if hasattr(thing, "cache_info"):  # a bounded one holds its values in links
                held = gc.get_referents(thing)
                parts += [own for own in held if not _holds_links(own)]
            self._queue += [(name, part, is_private) for part in parts]
            return
        with suppress(TypeError):
            return self.add_probe(name, memoryview(thing).tobytes)
        try:
            self.add_probe(name, functools.partial(pickle.dumps, thing))
        except NotTraced:
            raise
        except Exception:
            raise NotTraced(
                f"{name} is a {type(thing).__name__}, which cannot be watched for changes. "
                "Use it outside the step"
            ) from None

    def _take_attributes(self, name: str, thing: Any, is_private: bool) -> None:
        classes = (thing if isinstance(thing, type) else type(thing)).__mro__
        self._queue += [(kind.__name__, kind, False) for kind in classes if kind is not thing]
        if id(thing) in self._words:
            self._words.update(id(kind) for kind in classes if not _is_stock(kind))
        is_frameworks = any(map(_is_framework_class, classes))
        for kind in () if isinstance(thing, type) else classes:
            for field in vars(kind).get("__slots__", ()):
                if field not in ("__dict__", "__weakref__"):
                    self._take(Slot(dotted(name, field), thing, field, True, is_private), field, id(thing))
        if (attributes := attributes_of(thing)) is None:
            return
        self.sizes.append((Sized(name, attributes, thing, is_private or is_frameworks), list(attributes)))
        for key in map(str, list(attributes)):
            if key in _OF_A_MODULE:
                self._take(Slot(name, attributes, key), key, id(thing))
            elif not (key.startswith("__") and key.endswith("__")) or callable(attributes[key]):
                is_hidden = is_private or (is_frameworks and key.startswith("_"))
                always = () if key.startswith("__") and key.endswith("__") else (key, id(thing))
                self._take(Slot(dotted(name, key), attributes, key, False, is_hidden), *always)


class _Pointer:
    def __init__(self, pointer: Any) -> None:
        self._read = functools.partial(pointer.get, None) if isinstance(pointer, ContextVar) else pointer

    @property
    def value(self) -> Any:
        return self._read()


def dotted(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


def _words_in(code: CodeType) -> set[str]:
    if _BY_COMPUTED_NAME.isdisjoint(code.co_names) and "globals" not in code.co_names:
        return set(code.co_names)
    constants = [part for value in code.co_consts for part in (value if type(value) is tuple else [value])]
    return {*code.co_names, *(value for value in constants if type(value) is str)}


def attributes_of(thing: Any) -> Any:
    """Without calling any `__getattr__`, which may have effects."""
    kind: Any = type(thing)
    if issubclass(kind, type):
        return vars(thing)
    try:
        found = kind.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def _is_in_framework(module: Any) -> bool:
    return str(module).partition(".")[0] in _FRAMEWORKS


def _is_framework_class(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in ("torch", "torchrl", "tensordict")


def _is_stock(thing: Any) -> bool:
    """Whether it is one of a framework's own modules, classes or compiled functions."""
    kind = type(thing)
    if issubclass(kind, ModuleType):
        return _is_in_framework(thing.__name__)
    if issubclass(kind, type):
        return _is_in_framework(thing.__module__) or _is_native(thing)
    return kind is BuiltinFunctionType and _is_in_framework(thing.__module__)


def _holds_links(thing: Any) -> bool:
    return type(thing) is dict and any(type(own).__name__ == "_lru_list_elem" for own in thing.values())


def _is_a_switch(value: Any) -> bool:
    """Such as a flag, or a table for hooks on all modules. What is already filled is a cache."""
    return type(value) is bool or (isinstance(value, dict) and not value)


def _is_native(kind: type) -> bool:
    return bool(kind.__flags__ & _IS_NATIVE) or type(vars(kind).get("__new__")) is BuiltinFunctionType
