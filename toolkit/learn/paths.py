"""Which way each kind of update runs: eagerly or compiled, and as a CUDA graph or not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from toolkit.errors import notice
from toolkit.graphs.gpu import CudaGraph, TensorFunction
from toolkit.learn.compiler import NotCompiled, compile_function

_MOST_SHAPES = 2  # whole minibatches, and the rest
_MOST_UNROLLED = 32  # compiling takes longer with each


class Job(NamedTuple):
    """`step` is `gradient` and then `apply`. `keys` and `dimensions` say how its data form a batch."""

    name: Literal["step", "gradient", "apply"]
    keys: tuple[Any, ...] = ()
    dimensions: int = 0


class Paths:
    """Calls `run(job, tracing, *tensors)`, by the fastest way that is allowed and that works."""

    def __init__(
        self, run: Callable[..., Sequence[Tensor]], compiles: bool, captures: bool, core_layers: int
    ) -> None:
        self._run, self._compiles, self._core_layers = run, compiles, core_layers
        self.captures = captures
        self._functions: dict[tuple[Any, ...], TensorFunction] = {}

    @property
    def compiled(self) -> bool:
        return self._compiles and bool(self._functions)

    def __call__(self, job: Job, fixed: Sequence[Tensor], data: Sequence[Tensor]) -> Sequence[Tensor]:
        """`fixed` are the same tensors at every call, and may be changed in place."""
        if not (self._compiles or self.captures):
            return self._run(job, False, *fixed, *data)
        # A compiled library checks nothing about its inputs.
        signature = (job, data[-1].shape, *(tensor.dtype for tensor in data))
        if (function := self._functions.get(signature)) is None:
            function = self._functions[signature] = self._prepare(job, fixed, data)
        return function(*fixed, *data)

    def _prepare(self, job: Job, fixed: Sequence[Tensor], data: Sequence[Tensor]) -> TensorFunction:
        function: TensorFunction = functools.partial(self._run, job, False)
        inputs = [*fixed, *data]
        if sum(known.name == job.name for known, *_ in self._functions) == _MOST_SHAPES:
            self._go_eager("its batches keep changing shape")
        elif self._compiles and job.dimensions > 1 and self._core_layers * data[-1].shape[1] > _MOST_UNROLLED:
            self._go_eager(f"its core would unroll to over {_MOST_UNROLLED} steps of a layer")
        elif self._compiles:
            try:
                function = compile_function(lambda *given: self._run(job, True, *given), inputs)
            except NotCompiled as reason:
                self._go_eager(str(reason))
        return CudaGraph(function, inputs, len(fixed)) if self.captures and inputs[0].is_cuda else function

    def _go_eager(self, reason: str) -> None:
        notice(f"The update runs eagerly, because {reason}.")
        self._compiles = self.captures = False  # a CUDA graph would freeze what a trace would
        self._functions.clear()
