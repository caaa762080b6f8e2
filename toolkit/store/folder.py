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

from toolkit.config.toml import MAX_CONFIG_BYTES, is_same, read_toml, to_stored
from toolkit.errors import InputError, notice
from toolkit.files import naming_failures, replacing, user_path
from toolkit.store.checkpoint import Checkpoint, Damaged, read_checkpoint, write_checkpoint
from toolkit.store.pages import Pages
from toolkit.store.rows import read_rows

_CHECKPOINTS_KEPT, _LOCK = 3, ".toolkit-lock"
_OUR_CHECKPOINT = re.compile(r"\d{12,}\.pt")
_OUR_FILES = ("config.toml", "metrics.jsonl", "summary.json", "best.pt", "curves.png", "paths.png")


def _file(name: str) -> Any:
    return property(lambda folder: folder._home / name)


class RunFolder:
    """The only writer of a run's files. It replaces and deletes nothing that a run did not write."""

    config, metrics, summary, best, curves, paths = map(_file, _OUR_FILES)

    def __init__(self, path: str | Path) -> None:
        self._given = user_path(path)
        self._home = self._given.absolute()  # an env may change the working folder
        self._lock: int | None = None
        self._file_lock: int | None = None
        self._created: list[Path] = []
        self._copies: list[Path] = []
        self.pages = Pages(lambda: self._home)
        self._pages_of: dict[str, list[str]] = {}

    @property
    def path(self) -> Path:
        """As the user gave it, unless that no longer leads here."""
        with suppress(OSError):
            if self._lock is None or self._given.samefile(self._home):
                return self._given
        return self._home.resolve()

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
        return bool(self.checkpoints() or self.read_summary())

    def read_summary(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            summary = json.loads(self.summary.read_bytes())
            if isinstance(summary, dict) and {"status", "frames"} <= summary.keys():
                return summary
        return None

    def lock(self) -> None:
        """Become the folder's only writer. The lock goes with the process, so a crash leaves none."""
        self._create()
        if not self._home.is_dir():
            raise InputError(f"{self.path} is a file. --out must name a folder.")
        if not os.access(self._home, os.R_OK | os.W_OK | os.X_OK):
            raise InputError(f"{self.path} cannot be written to. Name another folder with --out.")
        self._lock = os.open(self._home, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock_for_other_nodes()
        except BlockingIOError:
            self._created = []
            raise InputError(
                f"A run is still going in {self.path}. Choose another --out, or stop it and use --resume."
            ) from None
        except OSError:
            notice(f"{self.path} cannot be locked on this file system. Start only one run in it at a time.")
        if (follower := Path(f"/proc/self/fd/{self._lock}")).is_dir():
            self._home = follower  # it leads here even if the folder is renamed

    def _lock_for_other_nodes(self) -> None:
        """On NFS a folder's lock holds on one node alone. That of a file open for writing reaches all."""
        descriptor = os.open(self._home / _LOCK, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        self._file_lock = descriptor

    def claim(self, resume: bool) -> None:
        """Lock the folder for a run, if that can lose nothing."""
        self.lock()
        if (replay := self._home / "replay").is_symlink() and not replay.exists():
            raise InputError(
                f"{self.path / 'replay'} is a link to {replay.readlink()}, which is not there. Mount or make "
                "that folder, or remove the link."
            )
        if not self.holds_run():
            if taken := [name for name in _OUR_FILES if os.path.lexists(self._home / name)]:
                raise InputError(
                    f"{self.path} holds no run, but has a {' and a '.join(taken)}, which a run would "
                    "replace. Choose another --out, such as a folder inside it."
                )
        elif not resume:
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume, or choose another --out."
            )
        elif not self.checkpoints() and not self._has_never_saved():
            raise InputError(
                f"{self.path} holds a run whose checkpoints are gone, and starting anew would erase its "
                "metrics. Choose another --out, or give its best.pt to `toolkit resume` with a new --out."
            )

    def _has_never_saved(self) -> bool:
        """As when it was killed before its first checkpoint. A batch's row is written before its save."""
        summary, rows = self.read_summary() or {}, read_rows(self.metrics)
        if summary.get("frames") or summary.get("status") not in ("running", "failed"):
            return False
        with suppress(InputError):
            every = read_toml(self.config).get("save_every")
            return not every or all(row["frames"] < every for row in rows[:-1])
        return not rows

    def remove_partial_files(self) -> None:
        """What a kill in the middle of a save left behind."""
        partials = [*self._home.glob(".*.partial"), *self._home.glob("checkpoints/.*.partial")]
        for partial in partials:
            name = partial.name[1:].removesuffix(".partial")
            if name in _OUR_FILES or _OUR_CHECKPOINT.fullmatch(name):
                partial.unlink()

    def erase(self) -> None:
        """Take back a start that failed before it had anything to keep."""
        for file in [*self.checkpoints(), *(self._home / name for name in _OUR_FILES)]:
            file.unlink(missing_ok=True)
        self.pages.keep_only(())
        for copy in self._copies:
            copy.unlink(missing_ok=True)
        folders = [folder for depth in (0, 1) for folder in {own.parents[depth] for own in self._copies}]
        for folder in [self._home / "checkpoints", *folders]:
            with suppress(OSError):
                folder.rmdir()

    def best_scores(self) -> tuple[float | None, float | None]:
        """best.pt's `best_return` and `best_figure`."""
        with suppress(InputError):
            best = read_checkpoint(self.best)
            return best["best_return"], best["best_figure"]
        return None, None

    def release(self) -> None:
        if self._lock is not None:
            self._given, self._home = self.path, self._home.resolve()
        if self._file_lock is not None:
            with suppress(OSError):
                (self._home / _LOCK).unlink()
            os.close(self._file_lock)
            self._file_lock = None
        with suppress(OSError):  # it succeeds only if the run never began
            for folder in self._created:
                folder.rmdir()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def checkpoints(self) -> list[Path]:
        return sorted(x for x in self._home.glob("checkpoints/*.pt") if _OUR_CHECKPOINT.fullmatch(x.name))

    def last_checkpoint(self) -> Checkpoint | None:
        """The newest one that is intact, or None if there are none."""
        files = self.checkpoints()
        for file in reversed(files):
            try:
                return read_checkpoint(self.path / "checkpoints" / file.name)
            except Damaged as error:
                if file == files[0]:
                    raise InputError(
                        f"Every checkpoint in {self.path} is damaged. Try {self.path / 'best.pt'}."
                    ) from None
                notice(f"warning: {error} Using the one before it.")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        file = self._home / "checkpoints" / f"{checkpoint['frames']:012d}.pt"
        with naming_failures(file):
            file.parent.mkdir(exist_ok=True)
        write_checkpoint(file, checkpoint)
        # Later names are damaged files that a resume passed over. They must not push out good ones.
        for old in [other for other in self.checkpoints() if other <= file][:-_CHECKPOINTS_KEPT]:
            self.pages.adopt(self._pages_in(old) if self.pages.exist() else ())
            old.unlink()
        self._pages_of[file.name] = checkpoint["pages"]
        if self.pages.exist():
            self._pages_of = {kept.name: self._pages_in(kept) for kept in self.checkpoints()}
            self.pages.keep_only({name for names in self._pages_of.values() for name in names})

    def start_from(self, checkpoint: Checkpoint, source: "RunFolder | None" = None) -> None:
        """Make this folder, which must hold no run, one that resumes from `checkpoint`, of `source`."""
        try:
            self.claim(resume=False)
            if source:
                self.pages.take_from(source.pages, checkpoint["pages"])
            self.save(checkpoint | {"best_return": None, "best_figure": None})
            self.write_config(checkpoint["config"])
        finally:
            self.release()

    def write_config(self, settings: dict[str, Any]) -> None:
        if len(text := tomli_w.dumps(settings).encode()) > MAX_CONFIG_BYTES:
            raise InputError(
                "The settings are over the 1 MiB that a config may be. Pass large data as a file."
            )
        with suppress(InputError):
            if is_same(to_stored(read_toml(self.config)), settings):
                return  # with any comments that the user has added
        with replacing(self.config) as file:
            file.write(text)

    def keep_copies(self, sources: dict[str, bytes]) -> None:
        """A place is named after its content, so one that exists is left as it is."""
        for place, source in sources.items():
            if not os.path.lexists(copy := self._home / place):
                with naming_failures(copy):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                with replacing(copy) as file:
                    file.write(source)
                self._copies.append(copy)

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.summary) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def _pages_in(self, file: Path) -> list[str]:
        if file.name in self._pages_of:
            return self._pages_of[file.name]
        with suppress(Damaged):
            return read_checkpoint(file)["pages"]
        return []

    def _create(self) -> bool:
        missing = [folder for folder in [self._home, *self._home.parents] if not os.path.lexists(folder)]
        try:
            self._home.mkdir(parents=True)
        except FileExistsError:
            return False
        except OSError as error:
            raise InputError(f"Cannot create {self.path}: {error.strerror}. Choose another --out.") from None
        self._created = missing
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
        has_summary = which == "best" and folder.read_summary()
        fix = (
            "No evaluation has given a score within the run's limits"
            if has_summary
            else "Name a folder that a run has saved to"
        )
        raise InputError(f"{folder.path} holds no {which} checkpoint. {fix}.")
    return checkpoint
