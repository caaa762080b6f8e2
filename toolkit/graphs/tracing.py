"""Tracing a function: recording it, in a form that reads no tensor's value behind the recorder's back."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from toolkit.graphs.callers import location, otherwise_raises
from toolkit.graphs.lifting import Lifter, Traced
from toolkit.graphs.optimizers import Traceable
from toolkit.graphs.recording import Recorder, memory_of, tensors_in
from toolkit.graphs.refusal import NotTraced, first_line
from toolkit.graphs.snapshot import copies
from toolkit.graphs.stages import TensorFunction
from toolkit.graphs.unchecked import unchecked_distributions, unchecked_losses
from toolkit.graphs.watch import Watch, memory_address

aten = torch.ops.aten
_SCALED_STEPS: dict[Any, Any] = {
    Tensor.add_: torch.clone,
    Tensor.addcdiv_: torch.div,
    Tensor.addcmul_: torch.mul,
}
_GIVE_VALUES = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__dlpack__",
    "__repr__",
    "__format__",
    "__reduce_ex__",
}
_GIVE_VALUES |= {"__bool__", "__float__", "__int__", "__index__", "__complex__"}
# They take a tensor for its shape, type or place in the autograd graph.
_TAKE_NO_VALUES = ("_as", "_like", "to", "grad", "backward", "broadcast_tensors")
_compiler: Any = torch.compiler
if hasattr(_compiler, "_is_compiling_flag"):
    _compiling: Any = functools.partial(mock.patch.object, _compiler, "_is_compiling_flag", True)
else:  # a newer torch keeps it for each thread
    _compiling = _compiler._compile_session_context


def trace_watched(
    function: Callable[..., tuple[Any, Sequence[Tensor]]],
    example: Sequence[Tensor],
    watch: Watch,
    optimizers: Traceable,
) -> tuple[Any, Traced]:
    """The function's labels, and a trace of it that uses only what `watch` sees."""
    labels = []

    def unlabelled(*tensors: Tensor) -> Sequence[Tensor]:
        own, results = function(*tensors)
        labels.append(own)
        return results

    try:
        with optimizers.tracing():
            traced = trace(unlabelled, copies(example))
    finally:
        watch.require_no_change()
    known = set(map(memory_address, [*watch.tensors, *optimizers.rates]))
    for tensor in [*traced.state, *traced.read]:
        if tensor.numel() and memory_address(tensor) not in known:
            raise NotTraced(
                f"it reaches a tensor of shape {list(tensor.shape)} by a way that cannot be watched. "
                "Keep that in a variable or an attribute"
            )
    for tensor in traced.read:
        watch.add_values_of(tensor)
    return labels[0], traced


def trace(function: TensorFunction, example: Sequence[Tensor]) -> Traced:
    """It calls `function` for real, and gives all tensors but `example` their values back."""
    recorder = Recorder(example, _DECOMPOSITIONS)
    try:
        with _as_if_compiling(), _Reading(recorder), recorder:
            results = function(*example)
        recorder.finish(results)
        return Lifter(recorder).traced()
    except NotTraced:
        raise
    except Exception as error:
        raise NotTraced(f"it cannot be traced ({first_line(error)})") from error
    finally:
        recorder.undo()


@contextmanager
def _as_if_compiling() -> Iterator[None]:
    """torch.optim and TorchRL then leave out the checks and shortcuts that read a tensor's value."""
    with ExitStack() as held:
        held.enter_context(warnings.catch_warnings(action="ignore"))
        held.enter_context(_compiling())
        # The recorder would not see where a cached cast came from.
        held.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        held.enter_context(unchecked_distributions())
        held.enter_context(unchecked_losses())
        yield


class _Reading(TorchFunctionMode):
    """Replaces the calls that read a value only by the way, and tells the recorder of those it cannot see."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, recorder = kwargs or {}, getattr(func, "__name__", ""), self._recorder
        if name == "__bool__" and recorder.varies(args[0]) and (truth := self._asserted(args[0])) is not None:
            return truth
        if name in _GIVE_VALUES:
            recorder.read_values(args[:1], "as a branch, .item() or .numpy() does. torch.where compiles")
        factor = kwargs.get("alpha", kwargs.get("value"))
        if func in _SCALED_STEPS and isinstance(factor, Tensor):  # an optimiser's learning rate
            return args[0].add_(factor * _SCALED_STEPS[func](*args[1:]))
        if func is torch.nn.functional.one_hot and (count := [*args[1:], *kwargs.values(), -1][0]) > 0:
            return (args[0].unsqueeze(-1) == torch.arange(count, device=args[0].device)).long()
        if func is torch.lstm:  # oneDNN's keeps a workspace only while gradients are on
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return func(*args, **kwargs)
        first = len(recorder.taken)
        result = func(*args, **kwargs)
        if len(recorder.taken) > first and not name.endswith(_TAKE_NO_VALUES):
            # An argument that reached no operation was read some other way, as by `torch.tensor([a, b])`.
            seen = set(map(memory_of, recorder.taken[first:] + _unwrapped(result)))
            unseen = [tensor for tensor in _unwrapped([args, kwargs]) if memory_of(tensor) not in seen]
            recorder.read_values(unseen, f"in {name}(). torch.stack and other operations on tensors compile")
        return result

    def _asserted(self, condition: Tensor) -> bool | None:
        """A condition that only guards a `raise` stays in the graph, which then raises too."""
        self._recorder.is_asserting = True
        try:
            truth = bool(condition)
        finally:
            self._recorder.is_asserting = False
        if not (condition.is_cpu and otherwise_raises(truth)):  # on a card it would end the process
            return None
        holds = condition != 0 if truth else condition == 0
        aten._assert_async.msg(holds, f"The check at {location()} failed. --compile off gives its own error.")
        return truth


def _unwrapped(values: Any) -> list[Tensor]:
    return [torch.func.debug_unwrap(tensor) for tensor in tensors_in(values)]  # of what vmap puts around them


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
