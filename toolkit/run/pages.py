"""A run's `replay` folder: the rows of a replay memory, in files that its checkpoints share."""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from toolkit.errors import InputError
from toolkit.run.checkpoint import load_tensors, naming, replacing

_OUR_PAGE = re.compile(r"[0-9a-f]{32}\.pt")


class Pages:
    """Each is named by its checksum, and so never changes. `home` gives the run folder's present path."""

    def __init__(self, home: Callable[[], Path]) -> None:
        self._home = home

    def has(self, name: str) -> bool:
        return bool(_OUR_PAGE.fullmatch(name)) and (self._folder / name).is_file()

    def put(self, rows: dict[Any, torch.Tensor]) -> str:
        torch.save(rows, data := io.BytesIO())
        name = _name(data.getvalue())
        with replacing(self._new(name)) as file:
            file.write(data.getbuffer())
        return name

    def get(self, name: str) -> dict[Any, torch.Tensor] | None:
        with suppress(OSError, InputError):
            if self.has(name) and _name((self._folder / name).read_bytes()) == name:
                return load_tensors(self._folder / name)
        return None

    def take_from(self, other: "Pages", names: Collection[str]) -> None:
        for name in (name for name in names if other.has(name) and not self.has(name)):
            with naming(new := self._new(name)):
                try:
                    os.link(other._folder / name, new)
                except OSError:  # another disk, or one with no links
                    shutil.copyfile(other._folder / name, new)

    def exist(self) -> bool:
        return self._folder.is_dir()

    def keep_only(self, names: Collection[str]) -> None:
        for file in list(self._folder.iterdir()) if self.exist() else ():
            is_ours = _OUR_PAGE.fullmatch(file.name.removeprefix(".").removesuffix(".partial"))
            if is_ours and file.name not in names:
                file.unlink()
        with suppress(OSError):
            self._folder.rmdir()

    @property
    def _folder(self) -> Path:
        return self._home() / "replay"

    def _new(self, name: str) -> Path:
        with naming(self._folder):
            self._folder.mkdir(exist_ok=True)
        return self._folder / name


def _name(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:32]}.pt"
