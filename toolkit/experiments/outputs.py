"""The files that commands write for the user."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from toolkit.config.files import user_path
from toolkit.errors import InputError


def output_file(to: str | Path, suffixes: Sequence[str]) -> Path:
    path = user_path(to)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--to must end in {' or '.join(suffixes)}, and {to} does not.")
    if path.is_dir():
        raise InputError(f"{to} is a folder. --to must name a file.")
    return path


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A name to write to. The file replaces `path` only if the block ends well."""
    path = path.absolute()  # an env may change the working folder
    draft = path.with_name(f".{os.getpid()}-{path.name.lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
