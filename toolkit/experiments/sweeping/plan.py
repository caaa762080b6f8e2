"""From seeds, a grid or a search to trials."""

import hashlib
import importlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit.config.base import BaseConfig
from toolkit.config.fields import Setting, check_all
from toolkit.config.files import layered, to_stored, user_path
from toolkit.config.user_code import import_module
from toolkit.errors import InputError, notice, require_extra
from toolkit.experiments.comparing.runs import shown
from toolkit.experiments.sweeping.pool import placements, run_trials
from toolkit.experiments.sweeping.trial import Trial
from toolkit.experiments.tables import aligned
from toolkit.parallel import forkserver
from toolkit.run.folder import RunFolder

_MOST_RUNS = 100_000
_SET_BY_THE_SWEEP = {"seed": "Use --seeds.", "resume": "It always resumes.", "out": "It names the runs."}


@dataclass(frozen=True)
class Sweep:
    """How a sweep ended.

    Attributes:
        path: The folder to give to `compare`.
        runs: For each run, its `path`, the `settings` that the sweep chose, `status`, `score` and `error`.
        best: After a search, the winning settings. `runs` then confirm them on fresh seeds.
    """

    path: Path
    runs: list[dict[str, Any]]
    best: dict[str, Any] | None = None

    def __str__(self) -> str:
        rows = [
            [str(run["path"]), run["status"], run["error"] if run["score"] is None else f"{run['score']:.5g}"]
            for run in self.runs
        ]
        winner = [f"Winner: {' '.join(f'{k}={shown(v)}' for k, v in self.best.items())}"] if self.best else []
        return "\n".join([*winner, aligned([["Run", "Status", "Score"], *rows])])


def sweep(
    recipe: str | ModuleType,
    *,
    out: str | Path,
    seeds: Sequence[int] = (1, 2, 3),
    grid: Mapping[str, Sequence[Any]] | None = None,
    search: Mapping[str, str | Sequence[Any]] | None = None,
    trials: int = 20,
    jobs: int | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Sweep:
    """Train every combination in `grid` on every seed. Called again, it goes on where it stopped.

    Args:
        recipe: A recipe's name, the file of a copied one, or a module with `Config` and `train`.
        out: The folder for all the runs.
        seeds: One run is made for each.
        grid: The values to try for each setting. `env_kwargs.NAME` reaches one of the env's arguments.
        search: In place of a grid, what Optuna may choose from: a list, `"LOW:HIGH"` or `"LOW:HIGH:log"`.
        trials: How many settings a search tries.
        jobs: How many runs go at once. By default, as many as the cores can keep busy.
        config: A TOML file of settings, beneath `settings`.
        **settings: The recipe's other settings, the same for every run.
    """
    forkserver.start()
    if (
        count := math.prod(len(x) for x in [seeds, *(grid or {}).values()] if isinstance(x, Sequence))
    ) > _MOST_RUNS:
        raise InputError(
            f"The sweep has {count:,} runs, and {_MOST_RUNS:,} is the most. Give fewer seeds or values."
        )
    seeds = Setting("seeds", tuple[int, ...], (), least=0).check(
        list(seeds) if isinstance(seeds, range) else seeds
    )
    jobs = Setting("jobs", int | None, None, least=1, most=1_024).check(jobs)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("--seeds takes one or more seeds, each once.")
    if grid and search:
        raise InputError("Give --grid or --search, not both. A search takes lists of values too.")
    grid, search = ({_lowered(k): v for k, v in table.items()} if table else None for table in (grid, search))
    plan, best, path = (
        _Plan(open_recipe(recipe), config, settings, [*(grid or search or ())]),
        None,
        user_path(out),
    )
    with ExitStack() as held:
        if search:
            require_extra("--search", "search", "optuna")
            from toolkit.experiments.sweeping.search import Search

            count = Setting("trials", int, 0, least=1, most=_MOST_RUNS).check(trials)
            searching = Search(search, plan.trial, path, seeds)
            _claim(path, held)
            name, best = searching.run(count, jobs)
            notice(f"Confirming the winner on seeds {', '.join(map(str, seeds))}.")
            path, points = path / f"winner-{name}", {"": best}
        else:
            points = _grid_points(grid or {})
        chosen = [(name, point | {"seed": seed}) for seed in seeds for name, point in points.items()]
        runs = [plan.trial(point, path / name / f"seed-{point['seed']}") for name, point in chosen]
        if len({repr(vars(run.config)) for run in runs}) < len(runs):
            raise InputError("--grid gives one value twice. Give each once.")
        if not search:
            _claim(path, held)
        slots = placements([run.config for run in runs], jobs, sum(run.status == "waiting" for run in runs))
        run_trials(runs, slots, len(runs), sum(run.config.frames for run in runs))
    if all(run.is_bad_input for run in runs):
        raise InputError(runs[0].error)
    described = [
        {"path": run.path, "settings": point, "status": run.status, "score": run.score, "error": run.error}
        for run, (_, point) in zip(runs, chosen, strict=True)
    ]
    return Sweep(path, sorted(described, key=lambda run: str(run["path"].parent)), best)


def _lowered(key: str) -> str:
    name, dot, inner = key.partition(".")
    return name.lower() + dot + inner


def open_recipe(recipe: str | ModuleType) -> Any:
    module = recipe
    if isinstance(recipe, str):
        if recipe.endswith(".py"):
            module = import_module(recipe, "RECIPE")
        elif recipe.isidentifier() and find_spec(f"toolkit.recipes.{recipe}"):
            module = importlib.import_module(f"toolkit.recipes.{recipe}")
    if not (hasattr(module, "Config") and hasattr(module, "train")):
        raise InputError(
            f"{recipe} is not a recipe. See `toolkit list`, or name a file with Config and train."
        )
    return module


class _Plan:
    def __init__(
        self, recipe: Any, file: str | Path | None, settings: dict[str, Any], varied: list[str]
    ) -> None:
        self._recipe, self._file, self._settings = recipe, file, check_all(recipe.Config, settings)
        for name in [*self._settings, *varied]:
            if name in _SET_BY_THE_SWEEP:
                raise InputError(f"A sweep sets {name} itself. {_SET_BY_THE_SWEEP[name]}")
        for name in varied:
            if name.replace("-", "_") in self._settings:
                raise InputError(f"{name} is both fixed and varied. Keep one.")

    def trial(self, point: Mapping[str, Any], path: Path) -> Trial:
        settings = self._settings
        for key, value in point.items():
            name, _, inner = key.partition(".")
            settings = layered(
                settings, check_all(self._recipe.Config, {name: {inner: value} if inner else value})
            )
        make = self._recipe.Config
        config: BaseConfig = make.from_file(self._file, **settings) if self._file else make(**settings)
        return Trial(self._recipe.train, config, path)


def _grid_points(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Each combination, under the name of its folder."""
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"The grid needs a list of one or more values for {name}, not {values!r}.")
    points = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        label = ",".join(sorted(f"{k.replace('-', '_')}={shown(to_stored(v))}" for k, v in point.items()))
        name = re.sub(r"[^\w.=,+-]+", "_", label)[:80]
        if name != label:  # two labels must not share a folder
            name += f"-{hashlib.sha256(label.encode()).hexdigest()[:6]}"
        if name in points:
            raise InputError(
                f"--grid gives {label} twice. Give each value once, and each callable its own name."
            )
        points[name] = point
    return points


def _claim(path: Path, held: ExitStack) -> None:
    folder = RunFolder(path)
    if folder.holds_run() or folder.metrics.exists():
        raise InputError(f"{path} holds a single run. Give the sweep a folder of its own with --out.")
    held.callback(folder.release)
    folder.lock()
