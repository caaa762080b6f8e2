"""Telling which runs had the same task, and which the same method."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.config.toml import simplified
from toolkit.config.versions import digest
from toolkit.experiments.comparing.runs import StoredRun, handling_of

Table = dict[str, Any]
_UNRECORDED, _BY_TASK = "unrecorded", "by task"


@dataclass(frozen=True)
class Group:
    """The seeds of one method on one task. `label` leaves out what all groups have in common."""

    label: str
    task: str
    method: str
    runs: list[StoredRun]


def grouped(runs: Sequence[StoredRun]) -> list[Group]:
    tasks = _task_words(runs)
    several_envs, several_recipes = len({run.env for run in runs}) > 1, len({r.recipe for r in runs}) > 1
    families = _by(runs, lambda run: (run.recipe, tasks[run.path]))
    tables = {key: _method_tables(family) for key, family in families.items()}
    names = {key: _telling_apart(family, tables[key]) for key, family in families.items()}
    shared = _across_tasks(tables, names)
    groups = []
    for (recipe, task), family in families.items():
        for words, part in _split(family, tables[recipe, task], names[recipe, task]).items():
            label = ", ".join([*task[not several_envs :], *[recipe] * several_recipes, *words])
            table = {name: shown(part[0][1].get(name)) for name in shared[recipe]}
            table |= {name: _BY_TASK for name, usual in shared[recipe].items() if table[name] not in usual}
            method = ", ".join([recipe, *_words(table, table)])
            groups.append(Group(label or recipe, ", ".join(task), method, [run for run, _ in part]))
    return groups


def repeats_a_seed(runs: Sequence[StoredRun]) -> bool:
    return len({run.settings["seed"] for run in runs}) < len(runs)


def shown(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(
        simplified(value) if isinstance(value, dict) else value, separators=(",", ":"), default=str
    )


def flat(settings: Table) -> Table:
    table: Table = {}
    for name, value in settings.items():
        table |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    return table


def differing(tables: Sequence[Table]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if any(table.get(name) != tables[0].get(name) for table in tables)]


def _task_words(runs: Sequence[StoredRun]) -> dict[Any, tuple[str, ...]]:
    """By each run's path: the env, and then what differs among the runs that were scored on it."""
    found: dict[Any, tuple[str, ...]] = {}
    for env, own in _by(runs, lambda run: run.env).items():
        tables = _with_code(own, [flat(run.task) for run in own], "env code")
        names = differing(tables)
        found |= {run.path: (env, *_words(table, names)) for run, table in zip(own, tables, strict=True)}
    return found


def _method_tables(runs: list[StoredRun]) -> list[Table]:
    tables = [
        {"preset": run.preset or "none"}
        | flat({k: v for k, v in run.settings.items() if k not in run.incidental})
        for run in runs
    ]
    return _with_code(runs, tables, "code")


def _with_code(runs: list[StoredRun], tables: list[Table], name: str) -> list[Table]:
    """A run that recorded no code counts as the others' version, if they have only one."""
    versions = [None if run.code is None else _version(run.code, name == "env code") for run in runs]
    if len(set(versions) - {None}) < 2:
        return tables
    return [table | {name: own or _UNRECORDED} for table, own in zip(tables, versions, strict=True)]


def _version(code: dict[str, str], of_env: bool) -> str:
    parts = [version for role, version in sorted(code.items()) if role.startswith("env") == of_env]
    return "built-in" if not parts else parts[0] if len(parts) == 1 else digest(" ".join(parts).encode())


def _telling_apart(runs: list[StoredRun], tables: list[Table]) -> list[str]:
    """The names of what differs. A preset stands for all that it sets."""
    by_preset = _by(tables, lambda table: table["preset"]).values()
    within = {name for own in by_preset for name in differing(own)}
    names = [name for name in differing(tables) if name in within or name == "preset"]
    if differing(tables) == ["preset"] or any(run.preset is None for run in runs):
        names = [name for name in differing(tables) if name != "preset"]
    learning = [name for name in names if name not in handling_of(runs[0].settings) | runs[0].handling]
    parts = _split(runs, tables, learning).values()
    return names if any(repeats_a_seed([run for run, _ in part]) for part in parts) else learning


def _split(runs: list[StoredRun], tables: list[Table], names: list[str]) -> dict[Any, list[Any]]:
    """Pairs of a run and its table, by their words for `names`, in the order of the values."""
    pairs = sorted(zip(runs, tables, strict=True), key=lambda pair: [_order(pair[1].get(n)) for n in names])
    return _by(pairs, lambda pair: _words(pair[1], names))


def _across_tasks(
    tables: dict[Any, list[Table]], names: dict[Any, list[str]]
) -> dict[str, dict[str, set[str]]]:
    """For each recipe, what tells its methods apart on any task, with the values that name a method.

    Where each task has just one value that not all have, as from its preset, those are one method's.
    """
    found: dict[str, dict[str, set[str]]] = {}
    for recipe, keys in _by(tables, lambda key: key[0]).items():
        found[recipe] = {}
        for name in dict.fromkeys(name for key in keys for name in names[key]):
            values = [{shown(table.get(name)) for table in tables[key]} for key in keys]
            common = set.intersection(*values)
            has_one_each = all(len(own - common) == 1 for own in values)
            found[recipe][name] = common if has_one_each else set.union(*values)
    return found


def _by(items: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return found


def _words(table: Table, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{name}={shown(table.get(name))}" for name in names)


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, shown(value))
