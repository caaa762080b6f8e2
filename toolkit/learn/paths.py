"""Which way an update runs: eagerly or compiled, and as a CUDA graph or not."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tensordict import TensorDict
from torch import Tensor, fx

from toolkit.errors import notice
from toolkit.graphs.closure import Closure
from toolkit.graphs.gpu import CudaGraph, TensorFunction
from toolkit.graphs.native import NoKernels, has_wide_matrices
from toolkit.graphs.stages import cut, in_stages
from toolkit.graphs.tracing import NotTraced, Traced, trace
from toolkit.learn.compiler import compile_graph
from toolkit.learn.optimizers import Optimizers
from toolkit.learn.waiting import compiling

_MOST_SHAPES = 2  # whole minibatches, and the rest


class Outcome(NamedTuple):
    """A step's metrics, side by side in the first tensor, and then each entry that it wrote to its batch."""

    names: tuple[str, ...]
    written: tuple[Any, ...]
    tensors: Sequence[Tensor]


class _Graph(NamedTuple):
    traced: Traced
    function: TensorFunction
    labels: tuple[tuple[str, ...], tuple[Any, ...]]


class Paths:
    """Calls `run(batch)` by the fastest way that is allowed and that gives what the eager call gives.

    `step` is the user's function within `run`. `mean` is what `across_ranks` does. `compiles_on`
    are types of device. `bfloat16` is for the CPU kernels' large products.
    """

    def __init__(
        self,
        run: Callable[[TensorDict], Outcome],
        step: Callable[..., Any],
        optimizers: Optimizers,
        mean: Callable[[Tensor, Tensor | None], Tensor],
        compiles_on: Collection[str],
        captures: bool,
        bfloat16: bool,
    ) -> None:
        self._run, self._step, self._optimizers, self._mean = run, step, optimizers, mean
        self._compiles_on, self._captures, self._bfloat16 = compiles_on, captures, bfloat16
        self._traces: bool | None = None  # until a batch shows the device
        self._compiles = False
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._closure: Closure | None = None
        self._is_rehearsing = False

    @property
    def compiled(self) -> bool:
        return self._compiles and bool(self._graphs)

    def across_ranks(self, value: Tensor, weight: Tensor | None) -> Tensor:
        return (cut if self._is_rehearsing else self._mean)(value, weight)

    def forget(self) -> None:
        """Trace anew, because the optimisers hold other tensors now."""
        self._graphs, self._closure = {}, None

    def refresh(self) -> None:
        """Take in what has changed since the last call. Between these, only the step itself may run."""
        if self._closure is None:
            return
        self._optimizers.read_rates()
        for change in self._closure.changes():
            states = [graph.traced.state for graph in self._graphs.values()]
            places = [(state, i) for state in states for i, own in enumerate(state) if own is change.before]
            is_captured = self._captures and getattr(change.now, "is_cuda", False)
            if is_captured or len(places) < len(states) or not self._closure.follow(change):
                return self._go_eager(_changed(change.name))
            for state, index in places:
                state[index] = change.now

    def __call__(self, keys: tuple[Any, ...], dimensions: int, columns: Sequence[Tensor]) -> Outcome:
        """`columns` are the batch's entries, contiguous. Its shape is their first `dimensions`.

        Call it with gradients off.
        """
        if self._traces is None:
            self._compiles, self._captures = (
                columns[0].device.type in self._compiles_on,
                self._captures and columns[0].is_cuda,
            )
            self._traces = self._compiles or self._captures
        if self._traces:
            # A compiled graph checks nothing about its inputs.
            signature = (keys, dimensions, *[(column.shape, column.dtype) for column in columns])
            if (graph := self._graphs.get(signature)) is None:
                if done := self._prepare(signature, columns):
                    return done
                graph = self._graphs.get(signature)
            if graph is not None:
                return Outcome(*graph.labels, graph.function(*graph.traced.inputs(columns)))
        return self._run(_batch(keys, dimensions, columns))

    def _prepare(self, signature: tuple[Any, ...], columns: Sequence[Tensor]) -> Outcome | None:
        """Make the graph, or go eager. Returns the outcome if a step was taken for real on the way."""
        keys, dimensions = signature[:2]

        def run(*tensors: Tensor) -> Outcome:
            return self._run(_batch(keys, dimensions, tensors))

        done = self._first_step(run, columns) if self._closure is None else None
        if len(self._graphs) == _MOST_SHAPES:
            self._go_eager("its batches keep changing shape")
        if self._closure is not None:
            restore, self._is_rehearsing = self._closure.checkpoint(), True
            try:
                with compiling():
                    self._graphs[signature] = self._build(run, columns, self._closure, restore)
            except NotTraced as reason:
                self._go_eager(str(reason))
            finally:
                restore()
                self._is_rehearsing = False
        return done

    def _first_step(self, run: Callable[..., Outcome], columns: Sequence[Tensor]) -> Outcome | None:
        """An eager step, which shows whether the step keeps state in Python, and makes what is made lazily.

        It is taken back if it can be, so that a resumed run does not round differently at its first step.
        """
        before = Closure(self._step, self._optimizers.rate_slots())
        restore, states = before.checkpoint(), self._optimizers.state_count()
        outcome = run(*_copies(columns))
        changed = [change.name for change in before.changes() if not change.fills_a_gap]
        if changed or not before.has_left_generators():
            self._go_eager(_changed(changed[0]) if changed else "it draws from NumPy's or Python's generator")
            return outcome
        self._optimizers.make_traceable()
        self._closure = Closure(self._step, self._optimizers.rate_slots())
        if self._optimizers.state_count() != states:
            return outcome
        restore()
        return None

    def _build(
        self,
        run: Callable[..., Outcome],
        columns: Sequence[Tensor],
        closure: Closure,
        restore: Callable[[], None],
    ) -> _Graph:
        labels = []

        def flat(*tensors: Tensor) -> Sequence[Tensor]:
            labels.append((outcome := run(*tensors))[:2])
            return outcome.tensors

        def results(function: TensorFunction) -> list[Tensor]:
            restore()
            return _copies([*function(*_copies(columns)), *closure.tensors.values()])

        with self._optimizers.tracing():
            traced = trace(flat, _copies(columns))
        if changes := closure.changes():
            raise NotTraced(_changed(changes[0].name))
        with warnings.catch_warnings(action="ignore"):
            example = traced.inputs(columns)
            function = in_stages(traced.graph, example, len(traced.state), self._finish, self.across_ranks)
            actual = results(lambda *tensors: function(*traced.inputs(tensors)))
        for expected, got in zip(results(flat), actual, strict=True):
            if (expected.double() - got.double()).norm() > 1e-3 * (1 + expected.double().norm()):
                raise NotTraced("it gives other results when traced, so it may be random or stateful")
        if self._bfloat16 and self._compiles and has_wide_matrices(traced.state):
            finish = functools.partial(self._finish, bfloat16=True)  # only now: it would fail that check
            function = in_stages(traced.graph, example, len(traced.state), finish, self.across_ranks)
        return _Graph(traced, function, labels[0])

    def _finish(
        self, graph: fx.GraphModule, example: Sequence[Tensor], fixed: int, bfloat16: bool = False
    ) -> TensorFunction:
        function: TensorFunction = graph.forward
        try:
            function = compile_graph(graph, example, bfloat16) if self._compiles else function
        except NoKernels as reason:  # the traced graph still saves all of the step's Python
            notice(f"The update runs eagerly, one traced operation at a time, because {reason}.")
            self._compiles = False
        return CudaGraph(function, example, fixed) if self._captures and example[0].is_cuda else function

    def _go_eager(self, reason: str) -> None:
        notice(f"The update runs eagerly, because {reason}.")
        self._traces = self._compiles = self._captures = False
        self.forget()


def _changed(name: str) -> str:
    return f"{name} changes, and a graph would freeze it. A tensor that is changed in place compiles"


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _batch(keys: tuple[Any, ...], dimensions: int, columns: Sequence[Tensor]) -> TensorDict:
    return TensorDict(dict(zip(keys, columns, strict=True)), columns[0].shape[:dimensions])
