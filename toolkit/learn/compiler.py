"""Compiling a traced graph. All calls into torch's private compiler are here."""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import tempfile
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
from toolkit.graphs.tracing import NotTraced, first_line

_LIBRARIES_KEPT = 100
_CPU_OPTIONS = {
    "compile_threads": 1,
    "cpp.use_decompose_tanh": True,  # the exact tanh takes a third of a small update
    # Trying out each vector instruction set, precompiling headers and optimising the glue slow a cold start.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


def compile_graph(graph: torch.fx.GraphModule, example: Sequence[Tensor]) -> TensorFunction:
    """`graph` for inputs shaped like `example`. It may change its inputs in place; `example` is kept."""
    compiler = os.environ.get("CXX", "clang++" if os.uname().sysname == "Darwin" else "g++")
    if example[0].device.type == "cpu" and not shutil.which(compiler):
        raise NotTraced(f"there is no C++ compiler ({compiler})")
    try:
        compiled = _compile(graph, example)
        compiled(*(tensor.detach().clone() for tensor in example))  # a missing kernel shows only now
    except InputError as error:
        raise NotTraced(f"it has nowhere to keep a library. {str(error).rstrip('.')}") from error
    except Exception as error:
        raise NotTraced(f"compiling failed ({first_line(error)})") from error
    return compiled


def _compile(graph: torch.fx.GraphModule, example: Sequence[Tensor]) -> TensorFunction:
    # `torch.compile` would add guards and a Python frame that cost half as much as a small update.
    from torch import _inductor

    inputs: list[Any] = [tensor.detach().clone() for tensor in example]
    if inputs[0].device.type != "cpu":
        with torch.no_grad():
            return _inductor.compile(graph, inputs, {"compile_threads": 1})
    # Ahead of time, because a library loads in milliseconds, and Inductor's own cache takes seconds.
    library = cache_folder("updates") / f"{_fingerprint(graph, inputs)}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        with suppress(OSError):  # where it can, one process compiles for all that need this graph
            fcntl.flock(lock, fcntl.LOCK_EX)
        checksum = library.with_suffix(".sha256")  # loading a library that was cut short kills the process
        if not (library.exists() and checksum.exists() and checksum.read_bytes() == _digest(library)):
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch, torch.no_grad():
                options = _CPU_OPTIONS | {"aot_inductor.output_path": f"{scratch}/update.so"}
                built: Any = _inductor.aot_compile(graph, tuple(inputs), options=options)
                with open(built, "rb") as file:
                    os.fsync(file.fileno())
                # This describes the operators that have no kernel in the library, and are called by name.
                for calls in Path(scratch).glob("*.wrapper.json"):
                    calls.replace(library.with_suffix(".json"))
                os.replace(built, library)
            checksum.write_bytes(_digest(library))
            keep_newest(library.parent, "*.so", _LIBRARIES_KEPT)
        os.utime(library)
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
    return lambda *tensors: runner.run(list(tensors))


def _digest(file: Path) -> bytes:
    parts = (part.read_bytes() for part in (file, file.with_suffix(".json")) if part.exists())
    return hashlib.sha256(b"".join(parts)).hexdigest().encode()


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
