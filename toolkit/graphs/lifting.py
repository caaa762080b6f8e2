"""Making a recording a pure graph: the tensors that it reached and its random draws become inputs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from toolkit.graphs.recording import Recorder, tensors_in
from toolkit.graphs.refusal import NotTraced
from toolkit.graphs.stages import written_by

aten = torch.ops.aten
# Their draws depend on the shape of a tensor argument, and not on its values.
_SHAPED_DRAWS = {aten.normal_, aten.uniform_, aten.exponential_, aten.random_, aten.bernoulli_.float}
_SHAPED_DRAWS |= {aten.randn_like, aten.rand_like, aten.randint_like, aten.bernoulli.p}
_METHODS = {aten.normal_.default, aten.uniform_.default, aten.exponential_.default}
_BY_A_NUMBER = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
}


class Traced(NamedTuple):
    """Call `graph(*inputs(arguments))`, with gradients off. The values of `read` are frozen in it."""

    graph: fx.GraphModule
    state: list[Tensor]
    used: list[int]
    draws: list[Callable[[], Tensor]]
    read: list[Tensor]
    uses_cpu: bool

    def inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """It draws from torch's generator exactly as the function would."""
        return [*self.state, *[arguments[index] for index in self.used], *[draw() for draw in self.draws]]


class Lifter:
    def __init__(self, recorder: Recorder) -> None:
        self._graph, self._reached, self._read = recorder.graph, recorder.reached, recorder.read
        self._arguments = list(self._graph.find_nodes(op="placeholder"))
        self._state: dict[fx.Node, Tensor] = {}
        self._draws: dict[fx.Node, Callable[[], Tensor]] = {}

    def traced(self) -> Traced:
        for node in reversed(list(self._graph.nodes)):
            if getattr(node.target, "namespace", "") == "profiler":
                self._graph.erase_node(node)
        for node in self._graph.find_nodes(op="call_function", target=aten.index_put_.default):
            self._fix_shape_of_masked_change(node)
        for node in list(self._graph.nodes):
            if node.target is aten.detach.default:
                node.replace_all_uses_with(node.args[0])
            elif node.target is aten.native_dropout.default:
                self._lift_dropout(node)
            elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                self._lift_draw(node)
            elif _has_open_shape(node):
                raise NotTraced(
                    f"it cannot be traced: the shape from {node.target} depends on values. "
                    "A product with the mask compiles"
                )
        self._graph.eliminate_dead_code(_has_effects)
        values = tensors_in([node.meta.get("val") for node in self._graph.nodes])
        uses_cpu = any(tensor.is_cpu and tensor.ndim for tensor in values)
        self._lift_state()
        used = [index for index, node in enumerate(self._arguments) if node.users]
        graph, copies = fx.Graph(), {}
        for index, node in enumerate([*self._state, *(self._arguments[i] for i in used), *self._draws]):
            copies[node] = graph.placeholder(f"input_{index}")
        for node in self._graph.nodes:
            if node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        module = fx.GraphModule(self._reached, graph)
        state, draws = list(self._state.values()), list(self._draws.values())
        return Traced(module, state, used, draws, list(self._read.values()), uses_cpu)

    def _placeholder(self, like: Any = None) -> fx.Node:
        with self._graph.inserting_before():
            node = self._graph.placeholder("lifted")
        node.meta["val"] = like
        return node

    def _fix_shape_of_masked_change(self, put: fx.Node) -> None:
        """`x[mask] += 1` becomes a choice between `x + 1` and `x`."""
        whole, indices, change, *accumulates = cast(Any, put.args)
        if change.target is aten.view.default and len(change.users) == 1:  # if the mask picked just one
            view, change = change, change.args[0]
            if any(map(_has_open_shape, change.all_input_nodes)):
                put.replace_input_with(view, change)
                self._graph.erase_node(view)
        if any(accumulates) or change.target not in _BY_A_NUMBER or len(change.all_input_nodes) > 1:
            return
        picked, mask = change.args[0], indices[0]
        if picked.target is not aten.index.Tensor or picked.args != (whole, indices) or len(indices) > 1:
            return
        is_whole_mask = _has_open_shape(picked) and mask.meta["val"].shape == whole.meta["val"].shape
        if is_whole_mask and picked.next is change and change.next is put and len(change.users) == 1:
            with self._graph.inserting_before(put):
                changed = self._graph.call_function(_BY_A_NUMBER[change.target], (whole, *change.args[1:]))
                changed.kwargs = change.kwargs
                chosen = self._graph.call_function(aten.where.self, (mask, changed, whole))
            put.target, put.args = aten.copy_.default, (whole, chosen)
            self._graph.erase_node(change)
            self._graph.erase_node(picked)

    def _lift_dropout(self, node: fx.Node) -> None:
        """A card draws and applies the mask in one operation. Only the drawing is lifted."""
        values, chance, trains = cast(Any, node.args)
        empty, kept = _maker_like(values.meta["val"]), self._placeholder(node.meta["val"][1])
        self._draws[kept] = lambda: aten.native_dropout.default(empty(), chance, trains)[1]
        scale = 1 if trains is False or chance == 1 else 1 / (1 - chance)
        with self._graph.inserting_before(node):
            dropped = self._graph.call_function(aten.mul.Tensor, (values, kept))
            scaled = self._graph.call_function(aten.mul.Tensor, (dropped, scale))
        scaled.meta["val"] = node.meta["val"][0]
        for result in list(node.users):
            result.replace_all_uses_with(kept if result.args[1] else scaled)
            self._graph.erase_node(result)
        self._graph.erase_node(node)

    def _lift_draw(self, node: fx.Node) -> None:
        operation: Any = node.target
        draw = functools.partial(operation, *node.args, **node.kwargs)
        if "attention" in str(operation) and not any(type(arg) is float and arg for arg in node.args):
            return  # it is random only with dropout
        if node.all_input_nodes:
            has_generator = node.kwargs.get("generator") is not None
            if (
                has_generator
                or not {operation, operation.overloadpacket} & _SHAPED_DRAWS
                or len(node.all_input_nodes) > 1
            ):
                name = operation.overloadpacket.__name__
                raise NotTraced(f"it draws random numbers with {name}, from tensors or its own generator")
            empty = _maker_like(node.all_input_nodes[0].meta["val"])
            arguments, options = node.args[1:], dict(node.kwargs)
            # A method takes a third of the time to call.
            call = getattr(Tensor, operation.overloadpacket.__name__) if operation in _METHODS else operation

            def draw() -> Tensor:  # type: ignore[misc]
                return call(empty(), *arguments, **options)

        noise = self._placeholder(node.meta["val"])
        self._draws[noise] = draw
        if operation._schema.is_mutable:
            node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], noise), {}
        else:
            node.replace_all_uses_with(noise)
            self._graph.erase_node(node)

    def _lift_state(self) -> None:
        """Tensors that share memory come from one input, because a compiled graph assumes that none do."""
        by_storage: dict[Any, dict[fx.Node, Tensor]] = defaultdict(dict)
        for node in self._graph.find_nodes(op="get_attr"):
            tensor = self._reached[str(node.target)]
            if not isinstance(tensor, Tensor):
                raise NotTraced(f"it uses a {type(tensor).__name__} of its own")
            if any(user.target is not aten.lift_fresh_copy.default for user in node.users):
                by_storage[tensor.device, tensor.untyped_storage().data_ptr() or id(tensor)][node] = tensor
        for sharing in by_storage.values():
            first, source = next(iter(sharing.values())), self._placeholder()
            layouts = {(t.storage_offset(), t.shape, t.stride()) for t in sharing.values()}
            if len({tensor.dtype for tensor in sharing.values()}) > 1:
                raise NotTraced("it reads the same memory as two dtypes")
            is_alone = len(layouts) == 1 and torch.empty_like(first).stride() == first.stride()
            size = first.untyped_storage().nbytes() // first.element_size()
            self._state[source] = first if is_alone else first.detach().as_strided([size], [1], 0)
            for node, tensor in sharing.items():
                with self._graph.inserting_before(node):
                    node.replace_all_uses_with(source if is_alone else self._view(source, tensor))
                self._graph.erase_node(node)

    def _view(self, flat: fx.Node, tensor: Tensor) -> fx.Node:
        call, start, shape = self._graph.call_function, tensor.storage_offset(), list(tensor.shape)
        if not tensor.is_contiguous():
            return call(aten.as_strided.default, (flat, shape, list(tensor.stride()), start))
        return call(
            aten.view.default, (call(aten.slice.Tensor, (flat, 0, start, start + tensor.numel())), shape)
        )


def _has_open_shape(node: fx.Node) -> bool:
    if node.target is aten.index.Tensor:
        return any(index.meta["val"].dtype == torch.bool for index in node.all_input_nodes[1:])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def _has_effects(node: fx.Node) -> bool:
    if hasattr(node.target, "_schema") and any(written_by(node.target, node.args, node.kwargs)):
        return True
    return node.is_impure()


def _maker_like(tensor: Tensor) -> Callable[[], Tensor]:
    layout = (tensor.shape, tensor.stride())
    return functools.partial(torch.empty_strided, *layout, dtype=tensor.dtype, device=tensor.device)
