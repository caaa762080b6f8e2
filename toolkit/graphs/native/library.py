"""Compiling the kernels for this processor, once."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from toolkit.errors import InputError
from toolkit.files import cache_folder, draft_of, keep_newest
from toolkit.graphs.mode import processor

_SOURCES = Path(__file__).with_name("kernels")
_TUNING = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS = ["-std=c++17", "-O2", _TUNING, "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"]
_FLAGS += ["-fopenmp-simd", "-pthread", "-shared", "-fPIC"]
_USUAL_COMPILERS = ("g++", "c++", "clang++")
_LIBRARIES_KEPT = 20


class NoKernels(Exception):
    """Says, in a few words, why they cannot be had."""


def enumeration(name: str) -> dict[str, int]:
    """The codes of an enum in `table.h`, by their names in lower case."""
    [names] = re.findall(rf"enum {name} {{(.*?)}}", (_SOURCES / "table.h").read_text(), re.DOTALL)
    return {own.lower(): code for code, own in enumerate(re.findall(r"\w+", names))}


def constant(name: str) -> int:
    [value] = re.findall(rf"constexpr int {name} = (\d+);", (_SOURCES / "table.h").read_text())
    return int(value)


def load_kernels() -> Callable[[bytes, int, ctypes.Array, int], bool]:
    asked = os.environ.get("CXX", "").strip()
    try:
        library = cache_folder("kernels") / f"{_fingerprint(asked or _USUAL_COMPILERS[0])}.so"
        if not _is_whole(library):
            _build(library, _compiler(asked))
    except (InputError, OSError) as error:
        raise NoKernels(f"it has nowhere to keep a library. {str(error).rstrip('.')}") from error
    with suppress(OSError):  # a cache may be read-only
        os.utime(library)
    try:
        run = ctypes.CDLL(str(library)).run
    except OSError as error:
        raise NoKernels(
            f"its library cannot be loaded ({error}). Set XDG_CACHE_HOME to a folder not mounted noexec"
        ) from error
    run.argtypes = [ctypes.c_char_p, ctypes.c_longlong, ctypes.c_void_p, ctypes.c_int]
    run.restype = ctypes.c_bool
    return run


def _compiler(asked: str) -> list[str]:
    """As for make, CXX is a command line, such as `ccache g++`."""
    for command in [asked] if asked else _USUAL_COMPILERS:
        if shutil.which((words := shlex.split(command))[0]):
            return words
    raise NoKernels(f"there is no C++ compiler ({asked or ', '.join(_USUAL_COMPILERS)})")


def _build(library: Path, compiler: list[str]) -> None:
    with ExitStack() as held:
        with suppress(
            OSError, NotImplementedError
        ):  # where files can be locked, one process compiles for all
            held.enter_context(FileLock(library.with_suffix(".lock")))
        if _is_whole(library):
            return
        with draft_of(library) as draft:
            command = [*compiler, *_FLAGS, str(_SOURCES / "run.cpp"), "-o", str(draft)]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                cause = errors[0] if errors else done.returncode
                raise NoKernels(f"compiling with {shlex.join(compiler)} failed ({cause})")
        library.with_suffix(".sha256").write_bytes(_digest(library))
        keep_newest(library.parent, "*.so", _LIBRARIES_KEPT)


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short kills the process."""
    checksum = library.with_suffix(".sha256")
    return library.exists() and checksum.exists() and checksum.read_bytes() == _digest(library)


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _fingerprint(compiler: str) -> str:
    """Nodes with other processors may share one home folder. An image may have dropped its compiler."""
    sources = [file.read_text() for file in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])]
    described = (sources, _FLAGS, compiler, platform.libc_ver(), processor())
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]
