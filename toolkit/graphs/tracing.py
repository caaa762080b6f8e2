"""Tracing a closure to a pure graph: the tensors that it reaches and its random draws become inputs."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torchrl.modules.distributions.utils import has_analytic_entropy
from torchrl.objectives import PPOLoss

from toolkit.graphs.gpu import TensorFunction
from toolkit.graphs.recording import NotTraced, record

aten = torch.ops.aten
# Their draws depend on the shape of a tensor argument, and not on its values.
_SHAPED_DRAWS = {aten.normal_, aten.uniform_, aten.exponential_, aten.random_, aten.bernoulli_.float}
_SHAPED_DRAWS |= {aten.randn_like, aten.rand_like, aten.randint_like}
_SCALED_STEPS: dict[Any, Any] = {
    Tensor.add_: torch.clone,
    Tensor.addcdiv_: torch.div,
    Tensor.addcmul_: torch.mul,
}
_SAMPLED_ENTROPY = PPOLoss._get_entropy


class Traced(NamedTuple):
    """Call `graph(*state, *the arguments that are used, *each draw's result)`, with gradients off."""

    graph: fx.GraphModule
    state: list[Tensor]
    used: list[int]
    draws: list[Callable[[], Tensor]]

    def inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """It draws from torch's generator exactly as the function would."""
        return [*self.state, *[arguments[index] for index in self.used], *[draw() for draw in self.draws]]


def trace(function: TensorFunction, example: Sequence[Tensor]) -> Traced:
    """It calls `function` for real, so the caller undoes what that changes."""
    try:
        with _as_if_compiling():
            graph, reached = record(function, example, _DECOMPOSITIONS)
    except NotTraced:
        raise
    except Exception as error:
        raise NotTraced(f"it cannot be traced ({first_line(error)})") from error
    return _Lifter(graph, reached).traced()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]


def unchecked_entropy(loss: Any, distribution: Any, adv_shape: Any) -> Any:
    """For `PPOLoss._get_entropy`, which reads back whether it is finite."""
    if has_analytic_entropy(distribution):
        return distribution.entropy().unsqueeze(-1)
    return _SAMPLED_ENTROPY(loss, distribution, adv_shape)


def unchecked_distributions() -> AbstractContextManager[Any]:
    """Their checks branch on values."""
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False)


@contextmanager
def _as_if_compiling() -> Iterator[None]:
    """torch.optim and TorchRL then leave out the checks and shortcuts that read a tensor's value."""
    with ExitStack() as held:
        held.enter_context(warnings.catch_warnings(action="ignore"))
        held.enter_context(mock.patch.object(torch.compiler, "_is_compiling_flag", True))
        held.enter_context(unchecked_distributions())
        held.enter_context(mock.patch.object(PPOLoss, "_get_entropy", unchecked_entropy))
        held.enter_context(_NoReading())
        yield


class _NoReading(TorchFunctionMode):
    """Replaces the calls that read a value only by the way, and refuses those that the tracer cannot see."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise NotTraced(f"it cannot be traced: it reads a tensor's values with {func.__name__}()")
        factor = kwargs.get("alpha", kwargs.get("value"))
        if func in _SCALED_STEPS and isinstance(factor, Tensor):  # an optimiser's learning rate
            return args[0].add_(factor * _SCALED_STEPS[func](*args[1:]))
        if func is torch.nn.functional.one_hot and (count := [*args[1:], *kwargs.values(), -1][0]) > 0:
            return (args[0].unsqueeze(-1) == torch.arange(count, device=args[0].device)).long()
        return func(*args, **kwargs)


def _normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    if size is not None or options.get("generator"):
        return NotImplemented
    like = torch.broadcast_tensors(*(part for part in (mean, std) if isinstance(part, Tensor)))[0]
    return like.new_empty(like.shape).normal_() * std + mean


def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    if count > 1 or generator:
        return NotImplemented
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)


def _bernoulli(chances: Tensor, *, generator: Any = None) -> Any:
    return NotImplemented if generator else (torch.rand_like(chances) < chances).to(chances.dtype)


# As torch's own kernels do it, so that the same numbers are drawn.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.multinomial.default: _multinomial,
    aten.bernoulli.default: _bernoulli,
}


class _Lifter:
    def __init__(self, graph: fx.Graph, reached: dict[str, Any]) -> None:
        self._graph, self._reached = graph, reached
        self._arguments = list(self._graph.find_nodes(op="placeholder"))
        self._state: dict[fx.Node, Tensor] = {}
        self._draws: dict[fx.Node, Callable[[], Tensor]] = {}

    def traced(self) -> Traced:
        for node in reversed(list(self._graph.nodes)):
            if getattr(node.target, "namespace", "") == "profiler":
                self._graph.erase_node(node)
        for node in list(self._graph.nodes):
            if node.target is aten.detach.default:
                node.replace_all_uses_with(node.args[0])
            elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                self._lift_draw(node)
            elif _has_open_shape(node):
                raise NotTraced(f"it cannot be traced: the shape from {node.target} depends on values")
        self._graph.eliminate_dead_code()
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
        return Traced(module, list(self._state.values()), used, list(self._draws.values()))

    def _placeholder(self) -> fx.Node:
        with self._graph.inserting_before():
            return self._graph.placeholder("lifted")

    def _lift_draw(self, node: fx.Node) -> None:
        operation: Any = node.target
        draw = functools.partial(operation, *node.args, **node.kwargs)
        if "attention" in str(operation) and not any(type(arg) is float and arg for arg in node.args):
            return  # it is random only with dropout
        if node.all_input_nodes:
            if not {operation, operation.overloadpacket} & _SHAPED_DRAWS or len(node.all_input_nodes) > 1:
                raise NotTraced(f"it draws random numbers with {operation.overloadpacket.__name__}")
            like = node.all_input_nodes[0].meta["val"]
            empty = functools.partial(
                torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device
            )
            arguments, options = node.args[1:], dict(node.kwargs)

            def draw() -> Tensor:  # type: ignore[misc]
                return operation(empty(), *arguments, **options)

        noise = self._placeholder()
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
