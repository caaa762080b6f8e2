"""Turning a function of tensors into one compiled graph. All calls into torch's private compiler are here."""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.config.cache import cache_folder, keep_newest
from toolkit.errors import InputError
from toolkit.graphs.gpu import TensorFunction

_LIBRARIES_KEPT = 100
_CPU_OPTIONS = {
    "compile_threads": 1,
    "cpp.use_decompose_tanh": True,  # the exact tanh takes a third of a small update
    # Trying out each vector instruction set, precompiling headers and optimising the glue slow a cold start.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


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
        except InputError as error:
            raise NotCompiled(f"it has nowhere to keep a library. {str(error).rstrip('.')}") from error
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

    inputs: list[Any] = [tensor.clone() for tensor in example]
    if inputs[0].device.type != "cpu":
        with torch.no_grad():
            return _inductor.compile(graph, inputs, {"compile_threads": 1})
    # Ahead of time, because a library loads in milliseconds, and Inductor's own cache takes seconds.
    library = cache_folder("updates") / f"{_fingerprint(graph, inputs)}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        with suppress(OSError):  # where it can, one process compiles for all that need this graph
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch, torch.no_grad():
                options = _CPU_OPTIONS | {"aot_inductor.output_path": f"{scratch}/update.so"}
                built: Any = _inductor.aot_compile(graph, tuple(inputs), options=options)
                with open(built, "rb") as file:
                    os.fsync(file.fileno())
                os.replace(built, library)
            keep_newest(library.parent, "*.so", _LIBRARIES_KEPT)
        os.utime(library)
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
    return lambda *tensors: runner.run(list(tensors))


def _fingerprint(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> str:
    """Of all that a library depends on. Nodes with other processors may share one home folder."""
    processor = platform.node()
    with suppress(OSError, IndexError):
        processor = re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[0]
    constants = [attrgetter(str(node.target))(graph) for node in graph.graph.find_nodes(op="get_attr")]
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in [*inputs, *constants]]
    machine = (torch.__version__, platform.libc_ver(), processor, torch.get_num_threads(), _CPU_OPTIONS)
    described = (graph.code, layouts, [constant.tolist() for constant in constants], machine)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def _outputs_and_inputs(function: TensorFunction, example: Sequence[Tensor]) -> list[Tensor]:
    inputs = [tensor.clone() for tensor in example]
    return [*function(*inputs), *inputs]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]
