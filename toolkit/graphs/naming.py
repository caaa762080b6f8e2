"""Names for a step's tensors, as its author would write them."""

from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from toolkit.graphs.reach import CONSTANTS, MOST_SLOTS, WRAPPED, Opaque, Slot, attributes_of, dotted


def name_tensors(function: Callable[..., Any]) -> dict[int, str]:
    """By id, a name for each tensor that lies near the variables of `function`."""
    names: dict[int, str] = {}
    seen: dict[int, Any] = {}
    queue: deque[tuple[str, Any]] = deque([("", function)])
    while queue and len(seen) < MOST_SLOTS:
        name, thing = queue.popleft()
        if id(thing) in seen or isinstance(thing, (*CONSTANTS, Opaque, type, ModuleType)):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, Tensor):
            names[id(thing)] = name
        else:
            queue += _named_parts(name, thing)
    return names


def _named_parts(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, FunctionType):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        yield from ((variable, Slot("", cell, "cell_contents", True).read()) for variable, cell in cells)
        yield from ((word, thing.__globals__.get(word)) for word in thing.__code__.co_names)
    elif isinstance(thing, nn.Module):
        yield from ((dotted(name, key), weight) for key, weight in thing.named_parameters())
    elif isinstance(thing, list | tuple | dict):
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        yield from ((dotted(name, key if type(key) in (str, int) else "key"), item) for key, item in items)
    else:
        yield from ((name, getattr(thing, field, None)) for field in WRAPPED if callable(thing))
        yield from ((dotted(name, key), item) for key, item in (attributes_of(thing) or {}).items())
