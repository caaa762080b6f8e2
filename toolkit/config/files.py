"""Config files and presets, both TOML."""

import os
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from toolkit.errors import InputError, suggest

MAX_CONFIG_BYTES = 1 << 20
# TOML has no null and no objects. These strings stand for them inside `env_kwargs` and `env`.
_NONE = "<none>"
_OBJECT = "<python object"


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is larger than the 1 MiB that a config file may be.")
        return from_stored(tomllib.loads(content.decode("utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def to_stored(value: Any) -> Any:
    """`value` in the plain types that both TOML and a checkpoint hold."""
    if value is None:
        return _NONE
    if isinstance(value, Mapping):
        return {str(key): to_stored(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_stored(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == () and not isinstance(value, type):
        return value.item()
    if type(value) in (bool, int, float, str):
        return value
    return f"{_OBJECT} {getattr(value, '__name__', type(value).__name__)}>"


def from_stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: from_stored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_stored(item) for item in value]
    return None if value == _NONE else value


def is_placeholder(value: Any) -> bool:
    """Whether a stored value only marks the place of a Python object that could not be stored."""
    return isinstance(value, str) and value.startswith(_OBJECT)


def presets_of(recipe: str) -> dict[str, dict[str, Any]]:
    file = resources.files("toolkit.recipes") / "presets" / f"{recipe}.toml"
    return tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}


def pick_preset(recipe: str, name: str, env: Any) -> tuple[str, dict[str, Any]]:
    """The named preset, or for `auto` the first one written for `env`."""
    presets = presets_of(recipe)
    if name == "auto":
        name = next((name for name, values in presets.items() if values.get("env") == env), "none")
    if name == "none":
        return name, {}
    if name not in presets:
        known = ", ".join([*presets, "none"])
        raise InputError(f"{recipe} has no preset {name!r}.{suggest(name, presets)} It has: {known}.")
    return name, presets[name]


def layered(beneath: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` wins. Its tables of arguments add to those beneath, unless they are empty."""
    tables = {
        key: beneath.get(key, {}) | value for key, value in above.items() if value and isinstance(value, dict)
    }
    return {**beneath, **above, **tables}
