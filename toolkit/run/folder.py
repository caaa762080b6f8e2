"""The files of a run folder."""

import fcntl
import itertools
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import tomli_w

from toolkit.config.files import MAX_CONFIG_BYTES
from toolkit.errors import InputError, notice
from toolkit.run.checkpoint import Checkpoint, Damaged, read_checkpoint, replacing, write_checkpoint

_CHECKPOINTS_KEPT = 3


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.best = self.path / "best.pt"
        self.curves = self.path / "curves.png"
        self.paths = self.path / "paths.png"
        self._lock: int | None = None
        self._created = False

    @classmethod
    def new(cls, *labels: str) -> "RunFolder":
        """A new folder under runs/, never the same one for two runs that start together."""
        name = re.sub(r"[^\w.-]+", "_", "-".join([*labels, time.strftime("%Y%m%d-%H%M%S")]))
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            folder = cls(Path("runs") / (name + suffix))
            if folder._create():
                break
        return folder

    def holds_run(self) -> bool:
        files = (self.config, self.metrics, self.summary, self.best)
        return any(file.exists() for file in files) or bool(self.checkpoints())

    def claim(self, resume: bool) -> None:
        """Become the folder's only writer. The lock goes with the process, so a crash leaves none."""
        self._create()
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file. --out must name a folder.")
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._created = False
            raise InputError(
                f"A run is still going in {self.path}. Choose another --out, or stop it and use --resume."
            ) from None
        except OSError:
            notice(f"{self.path} cannot be locked on this file system. Start only one run in it at a time.")
        if self.holds_run() and not resume:
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume, or choose another --out."
            )

    def remove_partial_files(self) -> None:
        """What a kill in the middle of a save left behind."""
        for partial in [*self.path.glob(".*.partial"), *self.path.glob("checkpoints/.*.partial")]:
            partial.unlink()

    def best_return(self) -> float | None:
        with suppress(InputError):
            return read_checkpoint(self.best)["best_return"]
        return None

    def release(self) -> None:
        if self._created:
            with suppress(OSError):  # it succeeds only if the run never began
                self.path.rmdir()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def checkpoints(self) -> list[Path]:
        return sorted((self.path / "checkpoints").glob("[0-9]*.pt"))

    def last_checkpoint(self) -> Checkpoint | None:
        """The newest one that is intact, or None if there are none."""
        files = self.checkpoints()
        for file in reversed(files):
            try:
                return read_checkpoint(file)
            except Damaged as error:
                if file == files[0]:
                    raise InputError(
                        f"Every checkpoint in {self.path} is damaged. Try {self.best}."
                    ) from None
                notice(f"warning: {error} Using the one before it.")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        file = self.path / "checkpoints" / f"{checkpoint['frames']:012d}.pt"
        file.parent.mkdir(exist_ok=True)
        write_checkpoint(file, checkpoint)
        # Later names are damaged files that a resume passed over. They must not push out good ones.
        for old in [other for other in self.checkpoints() if other <= file][:-_CHECKPOINTS_KEPT]:
            old.unlink()

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Make this folder, which must hold no run, one that resumes from `checkpoint`."""
        try:
            self.claim(resume=False)
            self.save(checkpoint | {"best_return": None})
            self.write_config(checkpoint["config"])
        finally:
            self.release()

    def write_config(self, settings: dict[str, Any]) -> None:
        if len(text := tomli_w.dumps(settings).encode()) > MAX_CONFIG_BYTES:
            raise InputError(
                "The settings are over the 1 MiB that a config may be. Pass large data as a file."
            )
        with replacing(self.config) as file:
            file.write(text)

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.summary) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def _create(self) -> bool:
        try:
            self.path.mkdir(parents=True)
        except FileExistsError:
            return False
        except OSError as error:
            raise InputError(f"Cannot create {self.path}: {error.strerror}. Choose another --out.") from None
        self._created = True
        return True


def open_checkpoint(run: str | Path, which: Literal["last", "best"] = "last") -> Checkpoint:
    """The checkpoint that `run`, a run folder or one file, stands for."""
    folder = RunFolder(run)
    if which not in ("last", "best"):
        raise InputError(f"checkpoint must be 'last' or 'best', not {which!r}.")
    if folder.path.is_file():
        return read_checkpoint(folder.path)
    if not folder.path.exists():
        raise InputError(f"There is no run folder or checkpoint at {run}.")
    if which == "best" and folder.best.exists():
        return read_checkpoint(folder.best)
    checkpoint = folder.last_checkpoint() if which == "last" else None
    if checkpoint is None:
        raise InputError(f"{run} holds no {which} checkpoint. Name a folder that a run has saved to.")
    return checkpoint
