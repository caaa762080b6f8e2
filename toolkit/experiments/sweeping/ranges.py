"""`LOW:HIGH` and `LOW:HIGH:log`, as a search and a population take them, and the settings' own."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from toolkit.config.base import BaseConfig
from toolkit.config.fields import Setting, settings_of
from toolkit.config.literals import parse_literal
from toolkit.errors import InputError, notice, suggest
from toolkit.experiments.comparing.grouping import shown
from toolkit.run.opening import env_of


class Range(NamedTuple):
    low: float
    high: float
    log: bool


def parse_range(text: Any) -> Range | None:
    with suppress(ValueError):
        low, high, *scale = (parse_literal(part.strip()) for part in str(text).lower().split(":"))
        are_numbers = {type(low), type(high)} <= {int, float}
        if are_numbers and low < high and (scale == [] or (scale == ["log"] and low > 0)):
            return Range(low, high, bool(scale))
    return None


def lowered(key: str) -> str:
    """Less what follows a dot, which is the name of an env's argument."""
    name, dot, inner = key.partition(".")
    return name.lower() + dot + inner


def search_space(asked: Any, config: BaseConfig, fixed: Collection[str]) -> dict[str, Any]:
    """`asked` is True, a list of names, or ranges by name with None for a setting's own."""
    declared = settings_of(type(config))
    if asked is True:
        asked = _main_settings(config, {name.lower().replace("-", "_") for name in fixed})
    if not isinstance(asked, Mapping):
        asked = dict.fromkeys([asked] if isinstance(asked, str) else asked)
    space = {}
    for key, values in asked.items():
        name = lowered(key).replace("-", "_")
        if values is None and name not in declared and "." not in name:
            raise InputError(f"--search: {config.recipe} has no setting {key}.{suggest(name, declared)}")
        space[name if values is None else lowered(key)] = (
            values if values is not None else _own_range(key, declared.get(name))
        )
    if None in asked.values():
        words = (f"{k}={v if isinstance(v, str) else ','.join(map(shown, v))}" for k, v in space.items())
        notice(f"Searching {' '.join(words)}")
    return space


def _main_settings(config: BaseConfig, fixed: set[str]) -> list[str]:
    """Those with a range, which the user has left open and which have an effect on this env."""
    run = SimpleNamespace(env=env_of(config), device=torch.device("cpu"))
    ranged = [own for own in settings_of(type(config)).values() if own.search and own.name not in fixed]
    if not (names := [own.name for own in ranged if not (own.ignored and own.ignored(config, run))]):
        raise InputError(
            "--search finds no setting with a range that is not fixed. Name some: lr=1e-5:1e-2:log."
        )
    return names


def _own_range(key: str, setting: Setting | None) -> Any:
    is_fraction = setting is not None and setting.type in (float, float | None)
    own = setting and setting.search
    if not own and setting and is_fraction and setting.most is not None and 0 < setting.most <= 1:
        own = f"{setting.most / 100 if setting.least is None else setting.least}:{setting.most}"
    if not own:
        raise InputError(
            f"--search: {key} has no range of its own. Write {key}=LOW:HIGH or {key}=A,B,C, or give its "
            "setting(...) a search=."
        )
    if is_fraction and (found := parse_range(own)):  # or 0:1 would be two whole numbers
        return f"{float(found.low)}:{float(found.high)}{':log' * found.log}"
    return own if isinstance(own, str) else list(own)
