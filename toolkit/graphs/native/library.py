"""Compiling the kernels for this processor, once."""

import ctypes
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from toolkit.config.cache import cache_folder, keep_newest
from toolkit.errors import InputError

SOURCE = Path(__file__).with_name("kernels.cpp")
_TUNING = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS = ["-std=c++17", "-O2", _TUNING, "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"]
_FLAGS += ["-fopenmp-simd", "-shared", "-fPIC"]
_LIBRARIES_KEPT = 20


class NoKernels(Exception):
    """Says, in a few words, why they cannot be had."""


def load_kernels() -> Callable[[int, int, ctypes.Array], bool]:
    compiler = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")
    if not shutil.which(compiler):
        raise NoKernels(f"there is no C++ compiler ({compiler})")
    try:
        run = ctypes.CDLL(str(_built(compiler))).run
    except (InputError, OSError) as error:
        raise NoKernels(f"it has nowhere to keep a library. {str(error).rstrip('.')}") from error
    run.argtypes, run.restype = [ctypes.c_void_p, ctypes.c_longlong, ctypes.c_void_p], ctypes.c_bool
    return run


def has_bfloat16() -> bool:
    """Whether bfloat16 is known to be faster here. That has been measured only on AMD's, which have SSE4a."""
    return {"avx512_bf16", "sse4a"} <= set(_processor().split())


def _processor() -> str:
    with suppress(OSError, IndexError):
        return re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[0]
    return platform.node()


def _built(compiler: str) -> Path:
    library = cache_folder("kernels") / f"{_fingerprint(compiler)}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        with suppress(OSError):  # where it can, one process compiles for all
            fcntl.flock(lock, fcntl.LOCK_EX)
        checksum = library.with_suffix(".sha256")  # loading a library that was cut short kills the process
        if not (library.exists() and checksum.exists() and checksum.read_bytes() == _digest(library)):
            partial = library.with_suffix(f".{os.getpid()}")
            done = subprocess.run([compiler, *_FLAGS, SOURCE, "-o", partial], capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise NoKernels(f"compiling with {compiler} failed ({[*errors, done.returncode][0]})")
            partial.replace(library)
            checksum.write_bytes(_digest(library))
            keep_newest(library.parent, "*.so", _LIBRARIES_KEPT)
        os.utime(library)
    return library


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _fingerprint(compiler: str) -> str:
    """Of all that the library depends on. Nodes with other processors may share one home folder."""
    program = os.stat(shutil.which(compiler) or compiler)
    described = (SOURCE.read_text(), _FLAGS, compiler, program.st_size, platform.libc_ver(), _processor())
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]
