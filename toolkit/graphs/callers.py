"""Looking at the Python code that called into torch."""

import dis
import inspect
from pathlib import Path
from types import FrameType

_BETWEEN = ("__torch_function__", "__torch_dispatch__")


def location() -> str:
    """The file and line of the nearest caller outside torch and this package."""
    frame = _caller()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "it"


def otherwise_raises(truth: bool) -> bool:
    """Whether the caller tests a condition, and would go straight to a `raise` if it were not `truth`."""
    if (frame := _caller()) is None:
        return False
    instructions = list(dis.get_instructions(frame.f_code))
    ahead = [op for op in instructions if op.offset >= frame.f_lasti and op.opname != "TO_BOOL"]
    jump = ahead[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return False
    is_taken = jump.opname.endswith("IF_TRUE") == truth
    for op in ahead[1:] if is_taken else [op for op in instructions if op.offset >= jump.argval]:
        if op.opname == "RAISE_VARARGS":
            return True
        if any(word in op.opname for word in ("JUMP", "RETURN", "YIELD", "STORE", "POP_TOP", "FOR_ITER")):
            break
    return False


def _caller() -> FrameType | None:
    frame = inspect.currentframe()
    while frame and _is_between(frame):
        frame = frame.f_back
    return frame


def _is_between(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_plumbing = module == "copy" or module.startswith(("torch.", "toolkit.graphs."))
    return is_plumbing or frame.f_code.co_name in _BETWEEN
