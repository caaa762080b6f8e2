"""The ways in which a function may be sped up, and what this processor offers."""

import platform
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Mode(NamedTuple):
    """The default is eager."""

    compiles_on: Collection[str] = ()  # types of device
    captures: bool = False  # on a card, as a CUDA graph
    bfloat16: bool = False  # for large products in the CPU's kernels
    traces: bool = False  # even where it is neither compiled nor captured, which still saves its Python


def has_bfloat16() -> bool:
    """Whether bfloat16 is known to be faster here. That has been measured only on AMD's, which have SSE4a."""
    return {"avx512_bf16", "sse4a"} <= set(processor().split())


def processor() -> str:
    with suppress(OSError, IndexError):
        return re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[0]
    return platform.node()
