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

aten = torch.ops.aten


class NotTraced(Exception):
    """Says, in a few words, why a function has to stay eager."""


def record(
    function: Callable[..., Sequence[Tensor]],
    example: Sequence[Tensor],
    replacements: Mapping[Any, Callable[..., Any]],
) -> tuple[fx.Graph, dict[str, Any]]:
    """The graph, and what its `get_attr` nodes name. Each node's `meta["val"]` is what it gave."""
    recorder = _Recorder(replacements)
    for index, tensor in enumerate(example):
        recorder.note(tensor, recorder.graph.placeholder(f"argument_{index}"))
    with recorder:
        results = list(function(*example))
    recorder.graph.output(recorder.nodes(results))
    return recorder.graph, recorder.reached


class _Recorder(TorchDispatchMode):
    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.graph, self._replacements = fx.Graph(), replacements
        self.reached: dict[str, Any] = {}
        self._nodes: dict[int, fx.Node] = {}  # by the id of a tensor, which its node keeps alive
        self._literal: set[int] = set()  # the memory of tensors that follow from numbers in the code

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._replacements:
            with self:
                if (replaced := self._replacements[func](*args, **kwargs)) is not NotImplemented:
                    return replaced
        given = tensors_in([args, kwargs])
        is_literal = func is aten.lift_fresh.default or (
            all(memory_of(tensor) in self._literal for tensor in given)
            and torch.Tag.nondeterministic_seeded not in func.tags
        )
        func = aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func
        result = func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags or func is aten.is_nonzero.default:
            if not is_literal:
                raise NotTraced("it cannot be traced: it reads a tensor's value, as a branch does")
            return result
        self.note(result, self.graph.call_function(func, self.nodes(args), self.nodes(kwargs)))
        if is_literal:
            self._literal.update(map(memory_of, tensors_in(result)))
        elif func._schema.is_mutable:
            self._literal.difference_update(map(memory_of, tensors_in(args[0] if result is None else result)))
        return result

    def note(self, value: Any, node: fx.Node) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self.note(part, self.graph.call_function(operator.getitem, (node, index)))

    def nodes(self, values: Any) -> Any:
        return map_aggregate(values, self._node)

    def _node(self, value: Any) -> Any:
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
