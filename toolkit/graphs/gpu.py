"""Pinned copies and CUDA graphs. Both are off by default, and do nothing on the CPU."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

TensorFunction = Callable[..., Sequence[Tensor]]
_WARM_UP_CALLS = 3


class GpuOptions(NamedTuple):
    """How acting may be sped up. `compiles` is for the CPU."""

    pin_memory: bool = False
    cuda_graphs: bool = False
    compiles: bool = False


def upload(data: Any, device: torch.device, pin_memory: bool) -> Any:
    """A tensor or TensorDict on `device`, in its own dtypes, so images travel as uint8."""
    if not pin_memory or device.type != "cuda":
        return data.to(device)
    if not isinstance(data, Tensor):
        return data.apply(lambda tensor: upload(tensor, device, True), device=device)
    # torch keeps pinned blocks for reuse, and holds each until its copy has ended.
    return data.to(device) if data.is_cuda else data.pin_memory().to(device, non_blocking=True)


class CudaGraph:
    """`function` for inputs shaped like `example`, replayed with one launch.

    The first `fixed` inputs are used where they lie, and may be changed in place. The rest are copied in.
    """

    def __init__(self, function: TensorFunction, example: Sequence[Tensor], fixed: int = 0) -> None:
        self._fixed = fixed
        self._inputs = [*example[:fixed], *(tensor.clone() for tensor in example[fixed:])]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(example[0].device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_CALLS):  # on copies, because an update changes its inputs
                    function(*(tensor.clone() for tensor in example))
            torch.cuda.current_stream().wait_stream(side)
            gc.collect()  # freeing an old graph during a capture would break it
            # A collector thread may be using the card meanwhile.
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        pairs = list(zip(self._inputs, inputs, strict=True))
        if any(own.data_ptr() != given.data_ptr() for own, given in pairs[: self._fixed]):
            raise RuntimeError(
                "With --cuda-graphs, change a buffer in place, as with fill_(). One was replaced."
            )
        for own, given in pairs[self._fixed :]:
            own.copy_(given)
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # the next replay overwrites them
