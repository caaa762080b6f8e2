"""Finding runs, and reading what a comparison needs of them. No checkpoint is opened."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.collect import CollectorConfig
from toolkit.config import RunConfig
from toolkit.config.budget import within_budget
from toolkit.config.criteria import Limit, criterion
from toolkit.config.fields import settings_of
from toolkit.config.older import upgraded
from toolkit.config.toml import from_stored, read_toml, simplified
from toolkit.config.user_code import open_recipe
from toolkit.errors import InputError
from toolkit.files import user_path
from toolkit.store.folder import RunFolder
from toolkit.store.rows import Row, is_number, read_numbers

_ROLES = {name: setting.role for name, setting in settings_of(CollectorConfig).items()}
_INCIDENTAL = {name for name, role in _ROLES.items() if role == "incidental"}
AXES = ("frames", "wall_s")
_HANDLING = {name for name, role in _ROLES.items() if role == "handling"}


def handling_of(settings: dict[str, Any]) -> set[str]:
    """The settings that say how a run was carried out, not what it learns. A3C's workers each learn."""
    return _HANDLING | {"workers"} if "collector" in settings else _HANDLING


@dataclass(frozen=True, eq=False)
class StoredRun:
    """`preset` and `code` are None for a run that did not record them."""

    path: Path
    recipe: str
    settings: dict[str, Any]
    incidental: set[str]
    handling: set[str]
    status: str
    rows: list[Row]
    evaluations: list[float]  # the mean return of each
    last_evaluation: dict[str, float]
    limits: list[Limit]
    random_return: float | None
    time_budget: float | None  # if that is what stopped it
    preset: str | None
    code: dict[str, str] | None  # the version of each role

    @property
    def is_finished(self) -> bool:
        return self.status in ("finished", "solved")

    @property
    def figures(self) -> dict[str, float]:
        """The env's own, in the last evaluation."""
        return {k: v for k, v in self.last_evaluation.items() if k not in ("return", "return_std", "length")}

    @property
    def env(self) -> str:
        return str(self.settings["eval_env"] or self.settings["env"])

    @property
    def task(self) -> dict[str, Any]:
        """What else decides the episodes that it was scored on."""
        own = self.settings
        return {name: own[name] for name in ("reset_kwargs", "scenes", "targets")} | {
            "env_kwargs": own["env_kwargs"] | own["eval_env_kwargs"],
            "max_episode_steps": own["eval_max_episode_steps"] or own["max_episode_steps"],
        }


def find_runs(paths: Sequence[str | Path], warnings: list[str]) -> list[StoredRun]:
    folders: dict[Path, RunFolder] = {}
    for path in map(user_path, paths):
        if not os.path.isdir(path):
            raise InputError(f"{path} is not a folder. Name run folders, or folders that hold them.")
        if not (found := list(_run_folders(Path(path), warnings))):
            warnings.append(f"{path} holds no run, and is skipped.")
        folders |= {folder.path.resolve(): folder for folder in found}
    runs = []
    for folder in folders.values():
        try:
            runs.append(_read(folder))
        except (InputError, OSError) as error:
            warnings.append(f"{folder.path} is skipped: {error}")
    if not runs:
        raise InputError(" ".join([*warnings, "There is no run to compare. Name a folder that holds some."]))
    return runs


def _run_folders(path: Path, warnings: list[str]) -> Iterator[RunFolder]:
    seen = set()

    def note(error: OSError) -> None:
        warnings.append(f"{error.filename} is skipped: {error.strerror}.")

    for parent, children, files in os.walk(path, onerror=note, followlinks=True):
        folder, real = RunFolder(parent), os.path.realpath(parent)
        if real in seen:  # links may form a loop
            children.clear()
        elif {"metrics.jsonl", "summary.json", "best.pt"} & {*files, *children} or folder.checkpoints():
            children.clear()
            yield folder
        elif "population.json" in files and folder.path != path:
            children.clear()  # its winner is in best/
        elif "search.json" in files and "search" in children:
            children.remove("search")
            warnings.append(
                f"{folder.path / 'search'} is skipped, because its best trial would flatter the winner."
            )
        children[:] = sorted(name for name in children if not name.startswith("."))
        seen.add(real)


def _read(folder: RunFolder) -> StoredRun:
    stored = read_toml(folder.config)
    if not {"env", "seed"} <= stored.keys() or not isinstance(stored["seed"], int):
        raise InputError("its config.toml is not a run's.")
    if not (rows := read_numbers(folder.metrics)):
        raise InputError("it has no metric rows.")
    try:
        summary = json.loads(folder.summary.read_bytes())
        recipe, status, final = str(summary["recipe"]), str(summary["status"]), summary["evaluation"]
        evaluations = [row["eval_return"] for row in rows if "eval_return" in row]
        if final and is_number(final.get("return_mean")):
            evaluations[-1:] = [final["return_mean"]]
        declared = _declared(recipe)
        roles = {name: own.role for name, own in settings_of(declared).items()} | summary.get("roles", {})
        random, starts = summary.get("random_play"), summary.get("starts", [])
        random_return, time_budget = random and float(random["return_mean"]), summary.get("time_budget")
        preset = str(starts[0]["preset"]) if starts and not starts[0]["frames"] else None
        code = _code(starts) if starts else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError("its summary.json is missing or damaged.") from None
    last = next((row for row in reversed(rows) if "eval_return" in row), {})
    figures = {name.removeprefix("eval_"): value for name, value in last.items() if name.startswith("eval_")}
    evolved = dict.fromkeys(_evolved(folder.path, stored["seed"]), "evolved")
    return StoredRun(
        path=folder.path,
        recipe=recipe,
        settings=_with_defaults(declared, stored) | evolved,
        incidental=_INCIDENTAL | {name for name, role in roles.items() if role == "incidental"},
        handling={name for name, role in roles.items() if role == "handling"},
        status=status,
        rows=rows,
        evaluations=evaluations,
        last_evaluation=figures,
        limits=criterion(str(stored.get("best_by", ""))).limits,
        random_return=random_return,
        time_budget=time_budget,
        preset=preset,
        code=code,
    )


def _code(starts: list[dict[str, Any]]) -> dict[str, str]:
    """A run that was resumed after an edit has had several versions."""
    found: dict[str, list[str]] = {}
    for start in starts:
        for role, own in start["code"].items():
            found.setdefault(role, []).append(str(own["version"]))
    return {role: "+".join(dict.fromkeys(versions)) for role, versions in found.items()}


def _declared(recipe: str) -> type:
    with suppress(InputError):
        return open_recipe(recipe).Config if recipe.isidentifier() else RunConfig  # only a built-in one
    return RunConfig


def _with_defaults(own: type, stored: dict[str, Any]) -> dict[str, Any]:
    """A run from before a setting existed ran with its recipe's default."""
    declared = settings_of(RunConfig) | settings_of(own)
    frames = stored.get("frames", 0)
    defaults = from_stored(
        simplified({name: within_budget(x.default, frames) for name, x in declared.items()})
    )
    return defaults | upgraded(RunConfig, {}) | upgraded(own, stored)


def _evolved(run: Path, seed: int) -> list[str]:
    """For a population's winner, the settings that it chose. They differ by seed, yet the method is one."""
    parent = run.resolve().parent
    if parent.name == "best":
        with suppress(OSError, ValueError, KeyError, TypeError):
            history = json.loads((parent.parent / f"population-{seed}" / "population.json").read_bytes())
            return list(history["plan"]["evolve"])
    return []
