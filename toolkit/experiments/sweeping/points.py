"""From a recipe and a point of settings to a trial, and from a grid to its points."""

import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.config.base import BaseConfig
from toolkit.config.fields import check_all
from toolkit.config.toml import layered, read_toml, simplified
from toolkit.errors import InputError
from toolkit.experiments.comparing.grouping import shown
from toolkit.experiments.sweeping.trial import Trial

_SET_BY_THE_SWEEP = {"seed": "Use --seeds.", "resume": "It always resumes.", "out": "It names the runs."}


class Plan:
    def __init__(
        self,
        recipe: Any,
        file: str | Path | None,
        settings: dict[str, Any],
        varied: list[str],
        lacking: Sequence[str] = (),
    ) -> None:
        """`lacking` are settings in the `file` that are meant for other recipes."""
        self._from_file = {k: v for k, v in read_toml(file).items() if k not in lacking} if file else {}
        if lacking:
            file, settings = None, layered(check_all(recipe.Config, self._from_file), settings)
            settings = {
                name: own for name, own in settings.items() if name not in [*varied, *_SET_BY_THE_SWEEP]
            }
        self._recipe, self._file, self._settings = recipe, file, check_all(recipe.Config, settings)
        for name in [*self._settings, *varied]:
            if name in _SET_BY_THE_SWEEP:
                raise InputError(f"A sweep sets {name} itself. {_SET_BY_THE_SWEEP[name]}")
        for name in varied:
            if name.replace("-", "_") in self._settings:
                raise InputError(f"{name} is both fixed and varied. Keep one.")

    def trial(self, point: Mapping[str, Any], path: Path, until: int | None = None) -> Trial:
        settings = self._settings
        for key, value in point.items():
            name, _, inner = key.partition(".")
            settings = layered(
                settings, check_all(self._recipe.Config, {name: {inner: value} if inner else value})
            )
        make = self._recipe.Config
        config: BaseConfig = make.from_file(self._file, **settings) if self._file else make(**settings)
        given = {*settings, *self._from_file}
        return Trial(self._recipe.train, config, path, until, given)


def grid_points(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Each combination, under the name of its folder."""
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"The grid needs a list of one or more values for {name}, not {values!r}.")
    points = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        label = ",".join(sorted(f"{k.replace('-', '_')}={shown(simplified(v))}" for k, v in point.items()))
        name = re.sub(r"[^\w.=,+-]+", "_", label)[:80]
        if name != label:  # two labels must not share a folder
            name += f"-{hashlib.sha256(label.encode()).hexdigest()[:6]}"
        if name in points:
            raise InputError(
                f"--grid gives {label} twice. Give each value once, and each callable its own name."
            )
        points[name] = point
    return points


def grid_trials(
    plan: Plan, points: Mapping[str, dict[str, Any]], seeds: Sequence[int], path: Path
) -> tuple[list[Trial], list[dict[str, Any]]]:
    chosen = [(name, point | {"seed": seed}) for seed in seeds for name, point in points.items()]
    runs = [plan.trial(point, path / name / f"seed-{point['seed']}") for name, point in chosen]
    if len({repr(vars(run.config)) for run in runs}) < len(runs):
        raise InputError("--grid gives one value twice. Give each once.")
    return runs, [point for _, point in chosen]
