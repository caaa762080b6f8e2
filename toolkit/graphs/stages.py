"""Cutting a graph where it has to come back to Python, as it does to talk to other ranks."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

TensorFunction = Callable[..., Sequence[Tensor]]

_LIBRARY = torch.library.Library("toolkit", "FRAGMENT")
_LIBRARY.define("cut(Tensor value, Tensor? more) -> Tensor")
_LIBRARY.impl("cut", lambda value, more: value.clone(), "CompositeExplicitAutograd")
cut = torch.ops.toolkit.cut.default
"""Marks the place in a trace. Until the graph is cut, it returns its first argument."""


class _Stage(NamedTuple):
    function: TensorFunction
    reads: list[fx.Node]
    writes: list[fx.Node]


def in_stages(
    module: fx.GraphModule,
    example: Sequence[Tensor],
    fixed: int,
    build: Callable[[fx.GraphModule, Sequence[Tensor], int], TensorFunction],
    at_cut: Callable[..., Tensor],
) -> TensorFunction:
    """`module`, with `at_cut` called at each `cut` and each part between them made by `build`.

    The first `fixed` inputs are the same tensors at every call. `build` gets a part, its inputs and their
    own `fixed`, and must leave the inputs as they are.
    """
    inputs, [output] = list(module.graph.find_nodes(op="placeholder")), module.graph.find_nodes(op="output")
    parts: list[list[fx.Node]] = [[]]
    for node in module.graph.nodes:
        if node.target is cut:
            parts += [[node], []]
        elif node.op == "call_function":
            parts[-1].append(node)
    if len(parts) == 1:
        return build(module, example, fixed)
    stages: list[_Stage] = []
    live = dict(zip(inputs, example, strict=True))
    trial = {node: tensor.clone() for node, tensor in live.items()}
    for index, part in enumerate(parts):
        later = [node for rest in parts[index + 1 :] for node in rest] + [output]
        wanted = {_base(source) for node in later for source in node.all_input_nodes}
        is_last = index == len(parts) - 1
        writes = list(output.args[0]) if is_last else [node for node in part if node in wanted]
        graph, reads = _extract(module, part, writes, inputs)
        if index % 2:
            function = _with_cut_as(graph, at_cut)
        else:
            given = [live[node] if node in live else trial[node] for node in reads]
            function = build(graph, given, sum(node in inputs[:fixed] for node in reads))
        if not is_last:  # the next part has to be built for the strides that this one really gives
            arguments = [trial[node] for node in reads]
            is_rerun = index % 2 == 0 and arguments[0].is_cpu
            trial.update(zip(writes, (function if is_rerun else graph)(*arguments), strict=True))
        stages.append(_Stage(function, reads, writes))

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        values = dict(zip(inputs, tensors, strict=True))
        for function, reads, writes in stages:
            results = function(*[values[node] for node in reads])
            values.update(zip(writes, results, strict=True))
        return results

    return run


def changed_inputs(module: fx.GraphModule) -> list[int]:
    """The places of the inputs that the graph writes to."""
    targets: list[fx.Node] = []
    for node in module.graph.nodes:
        if hasattr(node.target, "_schema"):
            fx.map_arg(written_by(node.target, node.args, node.kwargs), targets.append)
    bases = set(map(_base, targets))
    return [index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in bases]


def written_by(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that an operation writes to."""
    declared = operation._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | dict(kwargs)
    names = [own.name for own in declared if own.alias_info and own.alias_info.is_write]
    if (
        given.get("training") and "backward" not in operation.__name__
    ):  # a batch norm's schema leaves them out
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


def _with_cut_as(module: fx.GraphModule, at_cut: Callable[..., Tensor]) -> TensorFunction:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    [node] = graph.find_nodes(op="call_function", target=cut)
    node.target = lambda *arguments: at_cut(*arguments)
    return fx.GraphModule(module, graph).forward


def _aliased(node: fx.Node) -> fx.Node | None:
    """The node whose memory a view, or the result of an in-place operation, lies in."""
    if node.target is operator.getitem:
        return node.all_input_nodes[0] if _aliased(node.all_input_nodes[0]) else None
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    return node.all_input_nodes[0] if returns and returns[0].alias_info else None


def _base(node: fx.Node) -> fx.Node:
    return _base(source) if (source := _aliased(node)) else node


def _extract(
    module: fx.GraphModule, part: list[fx.Node], writes: list[fx.Node], inputs: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Views from earlier parts are made again, so that no two inputs share memory."""
    sources = [*writes, *(source for node in part for source in node.all_input_nodes)]
    outside = dict.fromkeys(base for s in sources if s not in part and (base := _base(s)).op != "get_attr")
    reads = [node for node in inputs if node in outside] + [node for node in outside if node not in inputs]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(reads)}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            is_done = getattr(getattr(node.target, "_schema", None), "is_mutable", False) and node not in part
            copies[node] = copy(node.all_input_nodes[0]) if is_done else graph.node_copy(node, copy)
        return copies[node]

    for node in part:
        copy(node)
    graph.output([copy(node) for node in writes])
    return fx.GraphModule(module, graph), reads
