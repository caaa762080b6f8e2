"""Where the toolkit keeps what it can make again."""

import os
from contextlib import suppress
from pathlib import Path

from toolkit.errors import InputError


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
