"""`toolkit sweep`, `toolkit compare` and `toolkit diagnose`."""

import dataclasses
import itertools
import json
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import toolkit
from toolkit.cli.arguments import checked_flags, parse_command
from toolkit.cli.recipes import require_recipe
from toolkit.config.fields import Setting, settings_of
from toolkit.config.literals import parse_literal, parse_values, split_values
from toolkit.config.user_code import open_recipe
from toolkit.errors import InputError, notice
from toolkit.parallel import forkserver

_SWEEP = [
    Setting("out", str, None, "The folder for all the runs."),
    Setting(
        "seeds",
        tuple[int, ...],
        (1, 2, 3),
        "One run is made for each, or one population (by default, 1).",
        least=0,
    ),
    Setting("grid", tuple[str, ...], (), "NAME=A,B,C or NAME=[TOML list], for each setting to vary."),
    Setting(
        "search",
        tuple[str, ...],
        (),
        "Tune the main settings, or these: NAME, NAME=LOW:HIGH[:log] or NAME=A,B,C.",
    ),
    Setting("trials", int, 20, "How many settings a search tries.", least=1),
    Setting("jobs", int | None, None, "Runs at once. By default as many as the cores keep busy.", least=1),
    Setting(
        "population", int | None, None, "Train this many members, and copy the best over the worst.", least=2
    ),
    Setting(
        "evolve", tuple[str, ...], (), "What a copy changes: NAME, or NAME=LOW:HIGH:log to start in a range."
    ),
    Setting("every", int | None, None, "Frames that each member trains between replacements.", least=1),
    Setting("ray", bool, False, "Run the trials on Ray."),
]
_JSON = Setting("json", bool, False, "Print one JSON object.")
_COMPARE = [
    Setting("out", str | None, "comparison", "The folder for the figures and the report, or none."),
    Setting("metric", str, "episode_return", "The metric that the curves show."),
    Setting(
        "score", str, "last", "A run's last evaluation, the mean of the last5 or so, or its curve's area."
    ),
    Setting(
        "normalize_by",
        str | None,
        None,
        "A CSV of env, low and high. By default random play and the best run.",
    ),
    _JSON,
]


def sweep_command(arguments: Sequence[str]) -> None:
    from toolkit.config.flags import FILE, given_flags

    if not (names := _subjects(arguments)):
        parse_command("sweep", "RECIPE...", _SWEEP, arguments)
    for name in names:
        if not name.endswith(".py"):
            require_recipe(name)
    forkserver.start()

    recipes = [open_recipe(name) for name in names]
    taken = {"resume", *(setting.name for setting in _SWEEP)}  # a recipe's own of these names go in --config
    own = {name: each for recipe in recipes[::-1] for name, each in settings_of(recipe.Config).items()}
    flags = [*_SWEEP, FILE, *(setting for name, setting in own.items() if name not in taken)]
    given = given_flags(flags, arguments[len(names) :], "toolkit sweep RECIPE...")
    # The others stay text, because each recipe has its own limits and choices.
    given |= {each.name: each.check(given[each.name]) for each in [*_SWEEP, FILE] if each.name in given}
    if "out" not in given:
        raise InputError("Name the sweep's folder with --out. Repeating the command then continues it.")
    if "trials" in given and "search" not in given:
        raise InputError("--trials counts the settings that --search tries. Add that, or use --seeds.")
    given |= {flag: _values_by_name(flag, given[flag]) for flag in ("grid", "search") if flag in given}
    if given.get("search") == {}:
        given["search"] = True
    result = toolkit.sweep(recipes, **given)
    print(result)
    notice(f"Next: toolkit compare {shlex.quote(str(result.path))}")
    if any(run["status"] == "failed" for run in result.runs):
        sys.exit(1)


def compare_command(arguments: Sequence[str]) -> None:
    folders = _subjects(arguments)
    given = {"out": "comparison"} | checked_flags(
        _COMPARE, arguments[len(folders) :], "toolkit compare DIR..."
    )
    if not folders:
        raise InputError("DIR comes first: toolkit compare DIR... [FLAGS].")
    as_json = given.pop("json", False)
    comparison = toolkit.compare(*folders, **given)
    print(json.dumps(dataclasses.asdict(comparison)) if as_json else comparison)
    if given["out"]:
        notice(f"The figures, the tables and report.html are in {given['out']}.")


def diagnose_command(arguments: Sequence[str]) -> None:
    run, given = parse_command("diagnose", "RUN", [_JSON], arguments)
    diagnosis = toolkit.diagnose(run)
    print(json.dumps(dataclasses.asdict(diagnosis)) if given.get("json") else diagnosis)


def _subjects(arguments: Sequence[str]) -> list[str]:
    return list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))


def _values_by_name(flag: str, entries: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in entries:
        name, _, text = map(str.strip, entry.partition("="))
        if flag == "search" and re.fullmatch(r"[\w.-]+", entry) and name not in found:
            found[name] = None
            continue
        if not text or name in found:
            raise InputError(
                f"--{flag} takes NAME=VALUES once for each name, such as lr=1e-3,3e-4, not {entry!r}."
            )
        if flag == "search" and re.fullmatch(r"[-+\d][^,]*:[^,]*", text):
            found[name] = text
        elif text.startswith("[") and len(split_values(text)) == 1:
            if not isinstance(values := parse_literal(text), list):
                raise InputError(f"--{flag}: {text} is not a TOML list. Write it like [[64,64],[256]].")
            found[name] = values
        else:
            found[name] = parse_values(f"--{flag} {name}", text)
    return found
