"""The files that commands write for the user."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from toolkit.errors import InputError
from toolkit.files import draft_of, user_path


def output_file(to: str | Path, suffixes: Sequence[str]) -> Path:
    path = user_path(to)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--to must end in {' or '.join(suffixes)}, and {to} does not.")
    if path.is_dir():
        raise InputError(f"{to} is a folder. --to must name a file.")
    return path


@contextmanager
def output_draft(path: Path) -> Iterator[Path]:
    """A name to write to. The file replaces `path` only if the block ends well."""
    with draft_of(path) as draft:
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.touch()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        yield draft
