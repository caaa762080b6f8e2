"""Presets: named tables of settings, in a TOML file for each recipe."""

import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from toolkit.config.toml import read_toml
from toolkit.errors import InputError, suggest

Table = dict[str, Any]


def built_in_file(recipe: str) -> Table:
    file = resources.files("toolkit.recipes") / "presets" / f"{recipe}.toml"
    return tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}


def presets_of(recipe: str, script: str | None = None) -> dict[str, Table]:
    """Those in the file beside a user's `script` come first, and then the built-in `recipe`'s."""
    entries = _entries(recipe, script)
    return {name: values for name, values in entries.items() if isinstance(values, dict)}


def pick_preset(recipe: str, script: str | None, name: str, env: Any) -> tuple[str, Table]:
    """The named preset, or for `auto` the first one written for `env`."""
    if name == "none":
        return name, {}
    presets = presets_of(recipe, script)
    if name == "auto":
        passed_over = _entries(recipe, script).get("by_name_only", ())
        for name, values in presets.items():
            if values.get("env") == env and name not in passed_over:
                return name, values
        return "none", {}
    if name not in presets:
        known = ", ".join([*presets, "none"])
        place = f" Yours go in {Path(script).with_suffix('.toml')}." if script else ""
        raise InputError(f"{recipe} has no preset {name!r}.{suggest(name, presets)} It has: {known}.{place}")
    return name, presets[name]


def loose_entries(script: str | None) -> Table:
    """What a user's file has outside any table."""
    return {name: entry for name, entry in _file_beside(script).items() if not isinstance(entry, dict)}


def _file_beside(script: str | None) -> Table:
    if script and (file := Path(script).with_suffix(".toml")).is_file():
        return read_toml(file)
    return {}


def _entries(recipe: str, script: str | None) -> Table:
    own, built_in = _file_beside(script), built_in_file(recipe)
    entries = own | {name: entry for name, entry in built_in.items() if name not in own}
    entries["by_name_only"] = [*own.get("by_name_only", ()), *built_in.get("by_name_only", ())]
    return entries
