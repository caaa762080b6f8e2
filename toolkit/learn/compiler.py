"""Turning a function of tensors into one compiled graph. All calls into torch's private compiler are here."""

import os
import shutil
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TensorFunction = Callable[..., Sequence[Tensor]]


class NotCompiled(Exception):
    """Says, in a few words, why a function has to stay eager."""


def compile_function(function: TensorFunction, example: Sequence[Tensor]) -> TensorFunction:
    """`function` for inputs shaped like `example`. It may change its inputs in place; `example` is kept."""
    device = example[0].device
    compiler = os.environ.get("CXX", "clang++" if os.uname().sysname == "Darwin" else "g++")
    if device.type == "cpu" and not shutil.which(compiler):
        raise NotCompiled(f"there is no C++ compiler ({compiler})")
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        warnings.simplefilter("ignore")
        graph = _trace(function, example)
        try:
            compiled = _compile(graph, example)
            actual = _outputs_and_inputs(compiled, example)
        except Exception as error:
            raise NotCompiled(f"compiling failed ({_first_line(error)})") from error
        # Tracing freezes Python values, so a second eager call shows whether any of them move.
        for expected, got in zip(_outputs_and_inputs(function, example), actual, strict=True):
            if (expected.double() - got.double()).norm() > 1e-3 * (1 + expected.double().norm()):
                raise NotCompiled(
                    "the network gives other results when traced, so it may be random or stateful"
                )
    return compiled


def _trace(function: TensorFunction, example: Sequence[Tensor]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    try:
        # Fake tensors have no values, so a branch on one raises instead of being frozen.
        graph, again = (make_fx(function, tracing_mode="fake")(*example) for _ in range(2))
    except Exception as error:
        raise NotCompiled(f"the network cannot be traced ({_first_line(error)})") from error
    if graph.code != again.code:
        raise NotCompiled("the network depends on Python values that change between calls")
    return graph


def _compile(graph: torch.fx.GraphModule, example: Sequence[Tensor]) -> TensorFunction:
    # `torch.compile` would add guards and a Python frame that cost half as much as a small update.
    from torch import _inductor

    options = {"cpp_wrapper": example[0].device.type == "cpu", "compile_threads": 1}
    # Trying out each vector instruction set and precompiling headers would triple a cold start.
    options |= {"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}
    with torch.no_grad():
        return _inductor.compile(graph, [tensor.clone() for tensor in example], options)


def _outputs_and_inputs(function: TensorFunction, example: Sequence[Tensor]) -> list[Tensor]:
    inputs = [tensor.clone() for tensor in example]
    return [*function(*inputs), *inputs]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]
