"""One run of a sweep, in a process of its own."""

import functools
import json
import math
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle

from toolkit.config.base import BaseConfig, stored_settings
from toolkit.config.budget import Share, within_budget
from toolkit.config.fields import flag, settings_of
from toolkit.config.older import is_from_an_earlier_release, upgraded
from toolkit.config.toml import from_stored, is_same, read_toml, simplified, to_stored
from toolkit.errors import TRIAL, InputError, exit_status, notice
from toolkit.experiments.comparing.runs import handling_of
from toolkit.parallel import forkserver
from toolkit.run.best import keeps_limits
from toolkit.run.origin import recipe_pieces
from toolkit.store.folder import RunFolder
from toolkit.store.rows import Row, parse_rows

_LEAST_SECONDS = 0.01


class Trial:
    """`status` is `waiting`, `running`, `finished`, `pruned` or `failed`.

    With `until`, it has finished once it has stopped there, and a later trial may take the run further.
    `given` are the names of the settings that the user chose.
    """

    def __init__(
        self,
        train: Callable[..., Any],
        config: BaseConfig,
        path: Path,
        until: int | None,
        given: Collection[str],
    ) -> None:
        self.config, self.path, self.given, self._train = config, path, given, train
        self.budget, self.is_solved = min(until or config.frames, config.frames), False
        self.keeps_limits = True
        self._folder, self._log = RunFolder(path), path.with_name(f"{path.name}.log")
        self.rows: list[Row] = []
        self.score: float | None = None
        self.error, self.is_bad_input = "", False
        self._read_to = self._identity = self._log_read_to = 0
        self._kept: dict[str, Any] = {}
        self._require_same_settings(given)
        self.status = "finished" if self._has_finished() else "waiting"
        self._read_new_rows()

    @property
    def frames(self) -> int:
        return min(self.budget, int(self.rows[-1]["frames"])) if self.rows else 0

    def start(self, placement: dict[str, Any], launch: Callable[[bytes, Path], Any]) -> None:
        """`placement` is its `cores`, and the settings that fit it to its share of the machine."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        settings = vars(self.config) | self._kept | placement | {"out": str(self.path), "resume": True}
        if self.config.time_limit and (spent := (self._folder.read_summary() or {}).get("wall_s")):
            settings["time_limit"] = max(
                self.config.time_limit - spent, _LEAST_SECONDS
            )  # it is for all of the run
        train = self._train
        if self.budget < self.config.frames:
            train = functools.partial(train, each_batch=functools.partial(_stop_at, self.budget))
        self._log_read_to = self._log.stat().st_size if self._log.exists() else 0
        self.process = launch(cloudpickle.dumps((train, type(self.config), settings)), self._log)
        self.status = "running"

    def poll(self) -> None:
        code = self.process.exitcode
        self._read_new_rows()
        if code is None:
            return
        if self._has_finished():
            self.status = "finished"
        elif self.status == "running":
            output = self._log.read_text("utf-8", "replace") if self._log.exists() else ""
            errors = re.findall(r"(?m)^[\w.]+: .*", output) if code in (1, 2) else []
            ending = f"It ended with exit code {code}." if code else "It stopped early; sweep again to go on."
            cause = errors[-1] if errors else ending
            self.status, self.is_bad_input = "failed", code == 2
            self.error = f"{cause.removeprefix('error: ')} (See {self._log}.)"

    def new_warnings(self) -> list[str]:
        """Those in its log since it was started, or since the last call."""
        with suppress(OSError), open(self._log, "rb") as file:
            file.seek(self._log_read_to)
            whole_lines = file.read().rpartition(b"\n")[0]
            self._log_read_to += len(whole_lines)
            return re.findall(r"(?m)^warning: .*", whole_lines.decode(errors="replace"))
        return []

    @property
    def has_older_code(self) -> bool:
        """Whether it has finished with another version of the recipe than the sweep has."""
        with suppress(KeyError, IndexError, TypeError, AttributeError):
            recorded = (self._folder.read_summary() or {})["starts"][-1]["code"]["recipe"]["version"]
            now = recipe_pieces(self.config, self._train.__globals__, self._train.__name__)["recipe"].version
            return self.status == "finished" and recorded != now
        return False

    def stop(self) -> None:
        """Have it save and exit."""
        if self.process.is_alive():
            self.process.terminate()

    def _read_new_rows(self) -> None:
        with suppress(FileNotFoundError), open(self._folder.metrics, "rb") as file:
            if (identity := os.fstat(file.fileno()).st_ino) != self._identity:
                self._identity, self._read_to, self.rows = identity, 0, []  # a resume writes the file anew
            file.seek(self._read_to)
            whole_lines = file.read().rpartition(b"\n")[0]
            self._read_to += len(whole_lines)
            self.rows += parse_rows(whole_lines)

    def _has_finished(self) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads(self._folder.summary.read_bytes())
            endings = ("finished", "stopped") if self.budget < self.config.frames else ("finished",)
            self.is_solved = summary["status"] == "solved"
            has_had_its_time = (summary.get("time_budget") or 0) >= 0.99 * (
                self.config.time_limit or math.inf
            )
            has_had_its_frames = summary["status"] in endings and summary["frames"] >= self.budget
            if self.is_solved or has_had_its_time or has_had_its_frames:
                self.score = summary["evaluation"].get("return_mean", summary["evaluation"].get("estimate"))
                self.keeps_limits = keeps_limits(self.config.best_by, summary["evaluation"])
                return True
        return False

    def _require_same_settings(self, given: Collection[str]) -> None:
        try:
            written = read_toml(self._folder.config)
            stored = to_stored(upgraded(type(self.config), written))
            summary = json.loads(self._folder.summary.read_bytes())
            recipe, spent = summary["recipe"], summary["frames"]
        except (OSError, ValueError, KeyError, TypeError):
            return  # it is new, or its own process will say what is damaged
        advice = "Repeat the sweep's first command, or choose another --out."
        if recipe != self.config.recipe:
            raise InputError(f"{self.path} was made by {recipe}, not {self.config.recipe}. {advice}")
        config, declared = self.config, settings_of(type(self.config))
        for name, wanted in stored_settings(config).items():
            before = stored.get(name, simplified(within_budget(declared[name].default, config.frames)))
            rebudgets = name == "frames" and wanted != before and wanted >= min(before, spent)
            # Its default may have been retuned since, or follow a budget that has changed.
            may_have_moved = is_from_an_earlier_release(written) or isinstance(declared[name].default, Share)
            if (
                may_have_moved
                and declared[name].role == "learning"
                and name not in given
                and wanted != before
            ):
                self._kept[name], wanted = from_stored({name: before})[name], before
            matters = declared[name].role == "learning" and name not in handling_of(stored)
            if matters and not (rebudgets or is_same(before, wanted)):
                raise InputError(f"{self.path} was run with {flag(name)} {before}, not {wanted}. {advice}")
            if rebudgets and any(key.endswith("_schedule") and stored[key] == "linear" for key in stored):
                notice(f"warning: other --frames move the schedule of {self.path} in mid-run.")


def launch_here(job: bytes, log: Path) -> Any:
    process = forkserver.CONTEXT.Process(target=_train, args=(job, log, dict(os.environ)), name=TRIAL)
    with forkserver.launching():
        process.start()
    return process


def _stop_at(frames: int, run: Any) -> None:
    if run.frames >= frames:
        run.stop()


def _train(job: bytes, log: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # the fork server has the one that it started with
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with exit_status():
        train, config_class, settings = cloudpickle.loads(job)
        os.environ["OMP_NUM_THREADS"] = str(settings.pop("cores"))
        train(config_class(**settings))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os.kill(os.getpid(), signal.SIGTERM)
