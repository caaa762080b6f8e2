"""Making a traced graph fast: with the toolkit's kernels on the CPU, and with Inductor on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.graphs.gpu import TensorFunction
from toolkit.graphs.native import NoKernels, Program
from toolkit.graphs.tracing import NotTraced, first_line


def compile_graph(
    graph: torch.fx.GraphModule, example: Sequence[Tensor], bfloat16: bool = False
) -> TensorFunction:
    """`graph` for inputs shaped like `example`. It may change its inputs in place; `example` is kept."""
    is_on_cpu = all(tensor.is_cpu for tensor in example)
    try:
        return Program(graph, example, bfloat16) if is_on_cpu else _with_inductor(graph, example)
    except NoKernels:
        raise
    except Exception as error:
        raise NotTraced(f"compiling failed ({first_line(error)})") from error


def _with_inductor(graph: torch.fx.GraphModule, example: Sequence[Tensor]) -> TensorFunction:
    # `torch.compile` would add guards and a Python frame that cost half as much as a small update.
    from torch import _inductor

    inputs: list[Any] = [tensor.detach().clone() for tensor in example]
    with torch.no_grad():
        compiled = _inductor.compile(graph, inputs, {"compile_threads": 1})
        compiled(*inputs)  # a missing kernel shows only now
    return compiled
