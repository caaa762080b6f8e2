"""Compiling, as the run around it sees it: a wait that is shown, and that a signal may end."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

_Wait = Callable[[], AbstractContextManager[object]]
_AROUND: ContextVar[_Wait] = ContextVar("around compiling", default=nullcontext)


def compiling() -> AbstractContextManager[object]:
    return _AROUND.get()()


@contextmanager
def around_compiling(wait: _Wait) -> Iterator[None]:
    token = _AROUND.set(wait)
    try:
        yield
    finally:
        _AROUND.reset(token)
