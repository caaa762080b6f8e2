"""Where the toolkit keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(*parts: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "actor-critic-toolkit"
    folder = root.joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
