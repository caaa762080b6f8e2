"""Recording the operations that a function runs, as an FX graph.

torch's `make_fx` takes ten times as long, and freezes a value that is read from a tensor in the closure.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit.graphs.callers import location
from toolkit.graphs.refusal import NotTraced
from toolkit.graphs.stages import written_by

aten = torch.ops.aten
_Sources = frozenset[int]


class Recorder(TorchDispatchMode):
    """Records what runs inside it. Each node's `meta["val"]` is what it gave.

    A `get_attr` node names one of `reached`: a tensor from outside. `read` are those whose values went into
    Python, and so are frozen in the graph.
    """

    def __init__(self, example: Sequence[Tensor], replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.graph, self._replacements = fx.Graph(), replacements
        self.reached: dict[str, Any] = {}
        self.read: dict[int, Tensor] = {}
        self._read_at: dict[int, str] = {}
        self.taken: list[Tensor] = []  # by each operation in turn
        self.is_asserting = False
        self._nodes: dict[int, fx.Node] = {}  # by the id of a tensor, which its node keeps alive
        # By memory: the outside tensors that it follows from. None is for what differs from call to call.
        self._sources: dict[int, _Sources | None] = {}
        self._outside: dict[int, Tensor] = {}
        self._written: set[int] = set()
        self._originals: list[tuple[Tensor, Tensor]] = []
        for index, tensor in enumerate(example):
            self._note(tensor, self.graph.placeholder(f"argument_{index}"))
            self._sources[memory_of(tensor)] = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in([args, kwargs])
        self.taken += given
        if func in self._replacements:
            with self:
                if (replaced := self._replacements[func](*args, **kwargs)) is not NotImplemented:
                    return replaced
        if torch.Tag.data_dependent_output in func.tags or func is aten.is_nonzero.default:
            if not self.is_asserting:
                self.read_values(given, "as a branch or .item() does. torch.where compiles")
            return func(*args, **kwargs)
        sources: _Sources | None = frozenset()
        if func is aten.lift_fresh.default:  # numbers in the code, or an array
            func = aten.lift_fresh_copy.default
        else:
            sources = self._sources_of(given)
        if torch.Tag.nondeterministic_seeded in func.tags:
            sources = None
        written = tensors_in(written_by(func, args, kwargs))
        for tensor in written:
            if memory_of(tensor) in self._outside:
                self._written.add(memory_of(tensor))
                self._originals.append((tensor.data, tensor.data.clone()))
        result = func(*args, **kwargs)
        self._note(result, self.graph.call_function(func, self.nodes(args), self.nodes(kwargs)))
        for tensor in tensors_in(result):
            self._sources.setdefault(memory_of(tensor), sources)
        for tensor in written:
            self._sources[memory_of(tensor)] = None if memory_of(tensor) in self._outside else sources
        return result

    def varies(self, tensor: Tensor) -> bool:
        return self._sources_of([tensor]) is None

    def read_values(self, tensors: Sequence[Tensor], how: str) -> None:
        """Allow it only if they follow from tensors that the function leaves as they are."""
        if (sources := self._sources_of(tensors)) is None:
            raise NotTraced(f"it cannot be traced: {location()} reads a tensor's value, {how}")
        self.read |= {key: self._outside[key] for key in sources}
        self._read_at |= dict.fromkeys(sources, location())

    def finish(self, results: Sequence[Tensor]) -> None:
        self.graph.output(self.nodes(list(results)))
        for key in self._written & self.read.keys():
            raise NotTraced(
                f"it cannot be traced: {self._read_at[key]} reads the value of a tensor that the step "
                "changes, such as a count. Move that line out of the step"
            )

    def undo(self) -> None:
        """Give the tensors from outside their values back."""
        for tensor, original in reversed(self._originals):
            tensor.copy_(original)

    def nodes(self, values: Any) -> Any:
        return map_aggregate(values, self._node)

    def _sources_of(self, tensors: Sequence[Tensor]) -> _Sources | None:
        found = []
        for tensor in tensors:
            if (key := memory_of(tensor)) not in self._sources:
                size = tensor.untyped_storage().nbytes() // tensor.element_size()
                self._outside[key] = tensor.data.as_strided([size], [1], 0)
                self._sources[key] = None if tensor.requires_grad else frozenset([key])
            found.append(self._sources[key])
        return None if None in found else frozenset().union(*found)  # type: ignore[arg-type]

    def _note(self, value: Any, node: fx.Node) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self._note(part, self.graph.call_function(operator.getitem, (node, index)))

    def _node(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage):
            raise NotTraced(f"it cannot be traced: {location()} copies a tensor's storage. .clone() compiles")
        if not isinstance(value, Tensor | torch.Generator):
            return value
        if id(value) not in self._nodes:
            self.reached[name := f"reached_{len(self.reached)}"] = value
            self._nodes[id(value)] = self.graph.create_node("get_attr", name)
            self._nodes[id(value)].meta["val"] = value
        return self._nodes[id(value)]


def memory_of(tensor: Tensor) -> int:
    """The same for tensors that are views of one another."""
    return tensor.untyped_storage()._cdata


def tensors_in(values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(values, lambda value: found.append(value) if isinstance(value, Tensor) else None)
    return found
