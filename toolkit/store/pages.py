"""A run's `replay` folder: the rows of a replay memory, in files that its checkpoints share."""

import hashlib
import io
import os
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from toolkit.errors import InputError
from toolkit.files import naming_failures, replacing
from toolkit.store.checkpoint import load_tensors

_OUR_PAGE = re.compile(r"[0-9a-f]{32}\.pt")
_MARK = "writer"


@runtime_checkable
class Paged(Protocol):
    """A tracked part that is too large to copy between checkpoints."""

    bulky: bool

    def snapshot(self) -> Callable[["Pages"], dict[str, Any]]:
        """A function that gives the present state later. Any pages that it writes are under `pages`."""

    def restore(self, state: Mapping[str, Any], fetch: Callable[[str], Any]) -> None: ...


class Pages:
    """Each is named by its checksum, and so never changes. `home` gives the run folder's present path.

    A folder that is a link may be other runs' too. There, pages are marked so that no two runs have the same,
    and only those that this run has written or named are deleted.
    """

    def __init__(self, home: Callable[[], Path]) -> None:
        self._home = home
        self._own: set[str] = set()

    def has(self, name: str) -> bool:
        return bool(_OUR_PAGE.fullmatch(name)) and (self._folder / name).is_file()

    def put(self, rows: dict[Any, torch.Tensor]) -> str:
        mark = {_MARK: secrets.token_hex(16)} if self._folder.is_symlink() else {}
        torch.save(rows | mark, data := io.BytesIO())
        name = _name(data.getvalue())
        with replacing(self._new(name)) as file:
            file.write(data.getbuffer())
        return name

    def get(self, name: str) -> dict[Any, torch.Tensor] | None:
        with suppress(InputError):
            if self._is_whole(name):
                return {key: rows for key, rows in load_tensors(self._folder / name).items() if key != _MARK}
        return None

    def take_from(self, other: "Pages", names: Collection[str]) -> None:
        if self.exist() and other.exist() and self._folder.samefile(other._folder):
            raise InputError(f"A fork needs a replay folder of its own, not {self._folder.resolve()}.")
        for name in (name for name in names if other.has(name) and not self._is_whole(name)):
            new = self._new(name)
            try:
                os.link(other._folder / name, new)
            except OSError:  # another disk, one with no links, or a copy that was cut short
                with replacing(new) as file:
                    file.write((other._folder / name).read_bytes())

    def exist(self) -> bool:
        return self._folder.is_dir()

    def adopt(self, names: Collection[str]) -> None:
        self._own.update(names)

    def keep_only(self, names: Collection[str]) -> None:
        is_shared = self._folder.is_symlink()
        for file in list(self._folder.iterdir()) if self.exist() else ():
            name = file.name.removeprefix(".").removesuffix(".partial")
            if file.name not in names and (name in self._own if is_shared else _OUR_PAGE.fullmatch(name)):
                file.unlink()
        self._own = set(names)
        with suppress(OSError):
            self._folder.rmdir()

    @property
    def _folder(self) -> Path:
        return self._home() / "replay"

    def _is_whole(self, name: str) -> bool:
        with suppress(OSError):
            return self.has(name) and _name((self._folder / name).read_bytes()) == name
        return False

    def _new(self, name: str) -> Path:
        with naming_failures(self._folder):
            self._folder.mkdir(exist_ok=True)
        self._own.add(name)
        return self._folder / name


def _name(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:32]}.pt"
