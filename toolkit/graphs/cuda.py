"""Making a traced graph fast on a card: Inductor joins its kernels, and a CUDA graph launches them as one."""

import copy
import gc
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, fx

from toolkit.graphs.snapshot import copies
from toolkit.graphs.stages import TensorFunction

_WARM_UP_CALLS = 3


def with_inductor(graph: fx.GraphModule, example: Sequence[Tensor]) -> TensorFunction:
    # `torch.compile` would add guards and a Python frame that cost half as much as a small update.
    from torch import _guards, _inductor
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    inputs: list = copies(example)
    # Inductor caches a graph only if there is a shape environment, and may change the graph that it is given.
    shapes = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with torch.no_grad():
        with _guards.tracing(_guards.TracingContext(shapes)):
            function = _inductor.compile(copy.deepcopy(graph), inputs, {"compile_threads": 1})
        function(*inputs)  # a missing kernel shows only now
    return function


class CudaGraph:
    """`function` for inputs shaped like `example`, replayed with one launch.

    The first `fixed` inputs are used where they lie. The rest are copied in, and those whose places are in
    `changed` are copied out again.
    """

    def __init__(
        self, function: TensorFunction, example: Sequence[Tensor], fixed: int, changed: Collection[int]
    ) -> None:
        self._fixed, self._changed = fixed, [index for index in changed if index >= fixed]
        self._inputs = [*example[:fixed], *copies(example[fixed:])]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(example[0].device):
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):  # around the capture too, which leaves its stream set if it fails
                for _ in range(_WARM_UP_CALLS):  # on copies, because an update changes its inputs
                    function(*copies(example))
                gc.collect()  # freeing an old graph during a capture would break it
                # A collector thread may be using the card meanwhile.
                with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                    self._outputs = function(*self._inputs)
            main.wait_stream(side)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for own, given in zip(self._inputs[self._fixed :], inputs[self._fixed :], strict=True):
            own.copy_(given)
        self._graph.replay()
        for index in self._changed:
            inputs[index].copy_(self._inputs[index])
        return [output.clone() for output in self._outputs]  # the next replay overwrites them
