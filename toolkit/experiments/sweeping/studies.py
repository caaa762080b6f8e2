"""The trials of a grid over one or more recipes."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.config.fields import flag, settings_of
from toolkit.config.toml import read_toml
from toolkit.errors import InputError, notice
from toolkit.experiments.sweeping.points import Plan, grid_points, grid_trials
from toolkit.experiments.sweeping.trial import Trial
from toolkit.store.folder import RunFolder


def study_trials(
    recipes: Sequence[Any],
    file: str | Path | None,
    settings: Mapping[str, Any],
    grid: Mapping[str, Sequence[Any]],
    seeds: Sequence[int],
    path: Path,
) -> tuple[list[Trial], list[dict[str, Any]]]:
    """Seed by seed, so that a study which is stopped early has some of everything."""
    names = [name_of(recipe) for recipe in recipes]
    if len(set(names)) < len(names):
        raise InputError(f"Each recipe needs a name of its own, and these are {', '.join(names)}.")
    in_file = read_toml(file) if file and len(recipes) > 1 else {}
    found = []
    for name, recipe in zip(names, recipes, strict=True):
        lacking = _lacking(recipe, recipes, [*settings, *grid, *in_file])
        if lacking:
            notice(f"{name} runs without {' and '.join(map(flag, lacking))}, which it does not have.")
        own, varied = ({k: v for k, v in table.items() if k not in lacking} for table in (settings, grid))
        plan = Plan(recipe, file, own, list(varied), lacking)
        folder = _folder(path, name, recipe, len(recipes) > 1)
        trials, points = grid_trials(plan, grid_points(varied), seeds, folder)
        found.append(list(zip(trials, points, itertools.repeat(name))))
    if len({frozenset(str(trial.config.env) for trial, *_ in own) for own in found}) > 1:
        raise InputError("These recipes have different envs by default. Give --env, or --grid env=A,B.")
    if older := [trial for own in found for trial, *_ in own if trial.has_older_code]:
        notice(
            f"warning: {len(older)} finished runs, such as {older[0].path}, had an earlier version of their "
            "recipe. They are not trained again. For the present version, choose another --out."
        )
    ordered = sorted(itertools.chain(*found), key=lambda entry: seeds.index(entry[1]["seed"]))
    points = [point | {"recipe": name} if len(recipes) > 1 else point for _, point, name in ordered]
    return [trial for trial, *_ in ordered], points


def name_of(recipe: Any) -> str:
    """Its file's, because two copies may have kept one `recipe`."""
    return Path(getattr(recipe, "__file__", None) or recipe.Config.recipe).stem


def _lacking(recipe: Any, recipes: Sequence[Any], keys: Iterable[str]) -> list[str]:
    """Those that only other recipes have. One that none has is left for its refusal."""

    def has(own: Any, key: str) -> bool:
        declared = settings_of(own.Config).get(key.partition(".")[0].lower().replace("-", "_"))
        return declared is not None and not declared.is_hidden

    return [key for key in dict.fromkeys(keys) if not has(recipe, key) and any(has(r, key) for r in recipes)]


def _folder(path: Path, name: str, recipe: Any, has_rivals: bool) -> Path:
    """Recipes may be added to a sweep, or left out, and each finds its runs where they are."""
    if (path / name).is_dir() or not has_rivals:
        return path / name if (path / name).is_dir() else path
    for run in itertools.chain(path.glob("seed-*/"), path.glob("*=*/seed-*/")):
        if summary := RunFolder(run).read_summary():
            made_by = (summary.get("starts") or [{}])[0].get("code", {}).get("recipe", {}).get("file")
            is_own = Path(made_by).stem == name if made_by else summary.get("recipe") == name
            return path if is_own else path / name
    return path / name
