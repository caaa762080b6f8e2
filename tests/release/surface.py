"""The public names, signatures, settings and flags of the toolkit that is imported, as plain data.

`python -m tests.release.surface API_PAGE` records a release's, with that release's toolkit imported.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
import typing
from pathlib import Path

from toolkit.cli import main
from toolkit.cli.recipes import recipe_sources
from toolkit.config.fields import settings_of

PACKAGES = ["", ".config", ".run", ".envs", ".models", ".collect", ".learn", ".parallel"]
RETURNED = [
    "toolkit.experiments.sweeping.plan.Sweep",
    "toolkit.experiments.comparing.comparison.Comparison",
    "toolkit.diagnosis.report.Diagnosis",
    "toolkit.experiments.exporting.Exported",
]
RECIPES = list(recipe_sources())
COMMANDS = [
    "eval",
    "video",
    "export",
    "check",
    "import",
    "scenes",
    "copy",
    "compare",
    "diagnose",
    "sweep ppo",
]


def find(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))]
        for p in inspect.signature(function).parameters.values()
    ]


def choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    return [
        choice for part in typing.get_args(kind) if not isinstance(part, list) for choice in choices(part)
    ]


def describe(thing):
    """Each member's parameters, or None for one that is only read. A setting has its choices."""
    if inspect.isfunction(thing):
        return {"()": parameters(thing)}
    if not inspect.isclass(thing):
        return {"choices": choices(thing)}
    members = {}
    for owner in reversed(thing.__mro__):
        for name in vars(owner) if owner.__module__.startswith("toolkit") else ():
            if name == "__init__" or not name.startswith("_"):
                member = getattr(thing, name)
                is_function = inspect.isfunction(member) or inspect.ismethod(member)
                members[name] = parameters(member) if is_function else None
    if dataclasses.is_dataclass(thing) and hasattr(thing, "from_file"):
        hints = typing.get_type_hints(thing)
        del members["__init__"]  # defaults may be retuned
        members |= {field.name: choices(hints[field.name]) for field in dataclasses.fields(thing)}
    elif dataclasses.is_dataclass(thing):
        members |= {field.name: None for field in dataclasses.fields(thing)}
    return members


def public_names():
    modules = [importlib.import_module(f"toolkit{package}") for package in PACKAGES]
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    return names + RETURNED + [f"toolkit.recipes.{r}.{name}" for r in RECIPES for name in ("Config", "train")]


def flags(*command):
    """Those in a command's help."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return sorted(set(re.findall(r"(?m)(?:^\W{0,4}|, )(--[a-z][a-z-]*)", text.getvalue())))


def hidden_settings(recipe):
    return [
        own.name for own in settings_of(find(f"toolkit.recipes.{recipe}.Config")).values() if own.is_hidden
    ]


def documented(name, page):
    """Only the members that the page shows under that name. It shows all of a config's settings."""
    members, title = describe(find(name)), name.rpartition(".")[2]
    if "from_file" in members or not inspect.isclass(find(name)):
        return members
    text = page.partition(f"### `{title}`")[2].partition("###")[0]
    shown = {
        *re.findall(rf"\b{title}\.(\w+)", text),
        *re.findall(r"`(\w+)`", "".join(re.findall("Attributes.*", text))),
    }
    if f"\n{title}(" in text:
        shown.add("__init__")
    return {member: calls for member, calls in members.items() if member in shown}


if __name__ == "__main__":
    folder, page = Path(__file__).parent, Path(sys.argv[1]).read_text()
    commands = [*COMMANDS, *(f"train {recipe}" for recipe in RECIPES)]
    all_flags = {command: flags(*command.split()) for command in commands}
    for run in sorted(folder.glob("*/*/config.toml")):
        if run.parent.name != "own":
            all_flags[f"resume {run.parent.relative_to(folder)}"] = flags("resume", str(run.parent))
    names = {name: documented(name, page) for name in public_names()}
    for file, table in {"names": names, "flags": all_flags}.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (folder / f"{file}.json").write_text(f"{{\n{lines}\n}}\n")
