"""From seeds, a grid, a search or a population to trials."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit.config.fields import Setting
from toolkit.config.user_code import open_recipe
from toolkit.envs.adapters.conforming import takes
from toolkit.errors import InputError, notice, require_extra
from toolkit.experiments.comparing.grouping import shown
from toolkit.experiments.sweeping.genes import named
from toolkit.experiments.sweeping.machines import Machines, run_trials
from toolkit.experiments.sweeping.points import Plan, grid_trials
from toolkit.experiments.sweeping.population import Population
from toolkit.experiments.sweeping.ranges import lowered, search_space
from toolkit.experiments.sweeping.studies import study_trials
from toolkit.experiments.tables import aligned
from toolkit.files import user_path
from toolkit.parallel import forkserver
from toolkit.store.folder import RunFolder

_MOST_RUNS, _THREE_SEEDS = 100_000, (1, 2, 3)


@dataclass(frozen=True)
class Sweep:
    """How a sweep ended.

    Attributes:
        path: The folder to give to `compare`.
        runs: For each run, its `path`, the `settings` that the sweep chose, `status`, `score` and `error`.
            Of a population there is the winner, with its last settings.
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
    recipe: str | ModuleType | Sequence[str | ModuleType],
    *,
    out: str | Path,
    seeds: Sequence[int] = _THREE_SEEDS,
    grid: Mapping[str, Sequence[Any]] | None = None,
    search: Mapping[str, str | Sequence[Any] | None] | Sequence[str] | bool | None = None,
    trials: int = 20,
    jobs: int | None = None,
    config: str | Path | None = None,
    population: int | None = None,
    evolve: Sequence[str] | Mapping[str, str | None] | None = None,
    every: int | None = None,
    ray: bool | None = None,
    **settings: Any,
) -> Sweep:
    """Train every combination in `grid` on every seed. Called again, it goes on where it stopped.

    Args:
        recipe: A recipe's name, the file of a copied one, or a module with `Config` and `train`. With a list
            of them, each takes the settings that it has.
        out: The folder for all the runs.
        seeds: A run, or a population, is made for each. By default 1, 2 and 3, or for a population 1.
        grid: The values to try for each setting. `env_kwargs.NAME` reaches one of the env's arguments.
        search: In place of a grid, what Optuna may choose from: a list, `"LOW:HIGH"`, `"LOW:HIGH:log"`, or
            None for the setting's own range. A list of names takes their own, and True the main settings'.
        trials: How many settings a search tries.
        jobs: How many runs go at once. By default, as many as the cores can keep busy.
        config: A TOML file of settings, beneath `settings`.
        population: In place of a grid, train this many members, and copy the best over the worst.
        evolve: The settings that a copy changes. `"NAME=LOW:HIGH:log"`, or a dict, gives a starting range.
        every: The frames that each member trains between replacements.
        ray: Run the trials on the Ray cluster at `RAY_ADDRESS`, or on one that is started here.
        **settings: The recipe's other settings, the same for every run.
    """
    forkserver.start()
    recipes: Any = recipe if isinstance(recipe, list | tuple) and recipe else [recipe]
    modules = [open_recipe(own) for own in recipes]
    evolution = {"population": population, "evolve": evolve, "every": every}
    evolves = any(value is not None for value in evolution.values())
    seeds = _checked_seeds(seeds[:1] if evolves and seeds is _THREE_SEEDS else seeds, grid)
    jobs = Setting("jobs", int | None, None, least=1, most=1_024).check(jobs)
    if search not in (None, False) and not search:
        raise InputError("search needs the settings to vary, or True for the recipe's main ones.")
    if len(modules) > 1 and (search or evolves):
        raise InputError(
            "--search and --population take one recipe. Give each its own sweep, and compare them."
        )
    if grid and search:
        raise InputError("Give --grid or --search, not both. A search takes lists of values too.")
    if evolves and (grid or search):
        raise InputError("Give one of --grid, --search and --population. --evolve takes ranges too.")
    grid = {lowered(key): values for key, values in (grid or {}).items()}
    path, best = user_path(out), None
    with ExitStack() as held:

        def begin() -> Machines:
            """Once the input has been checked."""
            _claim(path, held)
            return held.enter_context(closing(_machines(jobs, bool(ray))))

        if evolves:
            populations = _populations(modules[0], config, settings, evolution, seeds, path)
            machines = begin()
            return Sweep(path / "best", [own.run(machines) for own in populations])
        if not search:
            runs, points = study_trials(modules, config, settings, grid, seeds, path)
            machines = begin()
        else:
            require_extra("--search", "search", "optuna")
            from toolkit.experiments.sweeping.search import Search

            count = Setting("trials", int, 0, least=1, most=_MOST_RUNS).check(trials)
            usual = Plan(modules[0], config, settings, []).trial({}, path / "unused")
            space = search_space(search, usual.config, usual.given)
            plan = Plan(modules[0], config, settings, list(space))
            searching = Search(space, plan.trial, path, seeds)
            name, best = searching.run(count, machines := begin())
            notice(f"Confirming the winner on seeds {', '.join(map(str, seeds))}.")
            path = path / f"winner-{name}"
            runs, points = grid_trials(plan, {"": best}, seeds, path)
        slots = machines.slots([run.config for run in runs], sum(run.status == "waiting" for run in runs))
        run_trials(runs, slots, machines, len(runs), sum(run.config.frames for run in runs))
    if all(run.is_bad_input for run in runs):
        raise InputError(runs[0].error)
    described = [
        {"path": run.path, "settings": point, "status": run.status, "score": run.score, "error": run.error}
        for run, point in zip(runs, points, strict=True)
    ]
    return Sweep(path, sorted(described, key=lambda run: str(run["path"].parent)), best)


def _checked_seeds(seeds: Sequence[int], grid: Mapping[str, Sequence[Any]] | None) -> Sequence[int]:
    count = math.prod(len(x) for x in [seeds, *(grid or {}).values()] if isinstance(x, Sequence))
    if count > _MOST_RUNS:
        raise InputError(
            f"The sweep has {count:,} runs, and {_MOST_RUNS:,} is the most. Give fewer seeds or values."
        )
    seeds = Setting("seeds", tuple[int, ...], (), least=0).check(
        list(seeds) if isinstance(seeds, range) else seeds
    )
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("--seeds takes one or more seeds, each once.")
    return seeds


def _machines(jobs: int | None, on_ray: bool) -> Machines:
    if not on_ray:
        return Machines(jobs)
    require_extra("--ray", "ray", "ray")
    from toolkit.experiments.sweeping.on_ray import RayMachines

    return RayMachines(jobs)


def _populations(
    recipe: Any,
    file: str | Path | None,
    settings: dict[str, Any],
    options: Mapping[str, Any],
    seeds: Sequence[int],
    path: Path,
) -> list[Population]:
    if any(options.get(name) is None for name in ("population", "evolve", "every")):
        raise InputError(
            "A population needs all three, as in --population 8 --evolve lr entropy --every 50k."
        )
    if settings.get("time_limit"):
        raise InputError("A population's rounds are counted in frames. Leave out --time-limit.")
    if not takes(recipe.train, "each_batch"):
        raise InputError(
            "A population stops its members through each_batch. Have train take it, and pass it to Run."
        )
    size = Setting("population", int, 0, least=2, most=1_024).check(options["population"])
    every = Setting("every", int, 0, least=1).check(options["every"])
    starts = named(options["evolve"])
    plan = Plan(recipe, file, settings, [name for name, start in starts.items() if start is not None])
    return [Population(plan.trial, starts, size, every, seed, path) for seed in seeds]


def _claim(path: Path, held: ExitStack) -> None:
    folder = RunFolder(path)
    if folder.holds_run() or folder.metrics.exists():
        raise InputError(f"{path} holds a single run. Give the sweep a folder of its own with --out.")
    held.callback(folder.release)
    folder.lock()
