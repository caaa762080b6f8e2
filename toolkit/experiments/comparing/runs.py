"""Finding runs, and grouping them by the settings that differ. No checkpoint is opened."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.collect import CollectorConfig
from toolkit.config import RunConfig
from toolkit.config.budget import within_budget
from toolkit.config.fields import settings_of
from toolkit.config.older import upgraded
from toolkit.config.toml import from_stored, read_toml, simplified
from toolkit.config.user_code import open_recipe
from toolkit.errors import InputError
from toolkit.files import user_path
from toolkit.store.folder import RunFolder
from toolkit.store.rows import Row, read_rows

_ROLES = {name: setting.role for name, setting in settings_of(CollectorConfig).items()}
INCIDENTAL = {name for name, role in _ROLES.items() if role == "incidental"}
_HANDLING = {name for name, role in _ROLES.items() if role == "handling"}


def handling_of(settings: dict[str, Any]) -> set[str]:
    """The settings that say how a run was carried out, not what it learns. A3C's workers each learn."""
    return _HANDLING | {"workers"} if "collector" in settings else _HANDLING


@dataclass(frozen=True)
class StoredRun:
    path: Path
    recipe: str
    settings: dict[str, Any]
    status: str
    rows: list[Row]
    score: float | None  # the last evaluation's mean return
    figures: dict[str, float]  # its other means

    @property
    def is_finished(self) -> bool:
        return self.status in ("finished", "solved")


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


def grouped(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    """By label: the recipe and the env if they differ, then the settings that differ within those."""
    families = defaultdict(list)
    for run in runs:
        families[run.recipe, str(run.settings["env"])].append(run)
    several_recipes, several_envs = (len(set(names)) > 1 for names in zip(*families, strict=True))
    groups = {}
    for (recipe, env), family in families.items():
        parts = _split(family, INCIDENTAL | handling_of(family[0].settings))
        if any(repeats_a_seed(part) for part in parts.values()):
            parts = _split(family, INCIDENTAL)
        for words, part in parts.items():
            label = ", ".join([*[env] * several_envs, *[recipe] * several_recipes, *words])
            groups[label or recipe] = part
    return groups


def repeats_a_seed(runs: Sequence[StoredRun]) -> bool:
    return len({run.settings["seed"] for run in runs}) < len(runs)


def _split(runs: list[StoredRun], ignored: set[str]) -> dict[tuple[str, ...], list[StoredRun]]:
    tables = [_flat(run.settings) for run in runs]
    names = dict.fromkeys(name for table in tables for name in table if name not in ignored)
    differing = [name for name in names if any(table.get(name) != tables[0].get(name) for table in tables)]
    parts = defaultdict(list)
    pairs = sorted(
        zip(tables, runs, strict=True), key=lambda pair: [_order(pair[0].get(n)) for n in differing]
    )
    for table, run in pairs:
        parts[tuple(f"{name}={shown(table.get(name))}" for name in differing)].append(run)
    return parts


def shown(value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else json.dumps(
            simplified(value) if isinstance(value, dict) else value, separators=(",", ":"), default=str
        )
    )


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, shown(value))


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    return flat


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
    rows = [
        {name: value for name, value in row.items() if _is_number(value)} for row in read_rows(folder.metrics)
    ]
    rows = [row for row in rows if {"frames", "wall_s"} <= row.keys()]
    if not rows:
        raise InputError("it has no metric rows.")
    try:
        summary = json.loads(folder.summary.read_bytes())
        recipe, status, evaluation = str(summary["recipe"]), str(summary["status"]), summary["evaluation"]
        scores = [evaluation["return_mean"]] if evaluation else [row.get("eval_return") for row in rows]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError("its summary.json is missing or damaged.") from None
    score = next(filter(_is_number, reversed(scores)), None)
    last = next((row for row in reversed(rows) if "eval_return" in row), {})
    figures = {name.removeprefix("eval_"): value for name, value in last.items() if name.startswith("eval_")}
    figures = {
        name: value for name, value in figures.items() if name not in ("return", "return_std", "length")
    }
    settings = _with_defaults(recipe, stored) | dict.fromkeys(
        _evolved(folder.path, stored["seed"]), "evolved"
    )
    return StoredRun(folder.path, recipe, settings, status, rows, score, figures)


def _with_defaults(recipe: str, stored: dict[str, Any]) -> dict[str, Any]:
    """A run from before a setting existed ran with its recipe's default."""
    own = RunConfig
    with suppress(InputError):
        own = open_recipe(recipe).Config if recipe.isidentifier() else own  # only a built-in one is imported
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


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
