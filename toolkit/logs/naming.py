"""Every refusal of a log names it."""

from collections.abc import Iterator
from contextlib import contextmanager

from toolkit.errors import InputError


@contextmanager
def reading(data: str | None) -> Iterator[None]:
    if not data:
        raise InputError("Name a log with --data. `toolkit eval RUN --record FILE` makes one.")
    try:
        yield
    except InputError as error:
        raise InputError(f"--data {data}: {error}") from None
