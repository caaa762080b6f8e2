"""Users' paths, files that are written whole or not at all, and the cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from toolkit.errors import CannotWrite, InputError


def user_path(text: str | os.PathLike) -> Path:
    """With `~` as the home folder, which a shell does not expand in a file or after `=`."""
    path = Path(text)
    return path if os.path.lexists(path) else Path(os.path.expanduser(path))


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """A failure to write becomes one line. torch hides the system's error behind one of its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or isinstance(error, CannotWrite):
            raise
        raise CannotWrite(f"Cannot write {os.path.realpath(path)}: {cause.strerror or cause}.") from None


@contextmanager
def draft_of(path: Path, draft_name: str | None = None) -> Iterator[Path]:
    """A path to write to. If the block ends well, that file goes to the disk and takes the place of `path`.

    By default the draft has this process's id in its name, so that several may write the same `path`.
    """
    path = path.absolute()  # an env may change the working folder
    draft = path.with_name(draft_name or f".{os.getpid()}-{path.name.lower()}")
    try:
        yield draft
        with naming_failures(path):
            _sync(draft)
            draft.replace(path)
            _sync(path.parent)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """An open draft, for a folder with one writer. After a kill, the next writer finds it by its name."""
    with naming_failures(path), draft_of(path, f".{path.name}.partial") as draft, open(draft, "wb") as file:
        yield file


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cache_folder(*parts: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "actor-critic-toolkit"
    folder = root.joinpath(*parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the cache, {folder}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
        ) from None
    return folder


def keep_newest(folder: Path, pattern: str, count: int) -> None:
    """Delete all but the `count` files that were touched last, and each one's namesakes."""
    with suppress(OSError):  # another process may be doing the same
        for old in sorted(folder.glob(pattern), key=os.path.getmtime)[:-count]:
            for file in folder.glob(f"{old.stem}.*"):
                file.unlink()
