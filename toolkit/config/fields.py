"""Declaring a setting, and checking a value against its type and range."""

import dataclasses
import functools
import inspect
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from toolkit.config.foreign import hint_for
from toolkit.config.literals import doubt_about, parse_literal
from toolkit.errors import InputError, notice, suggest

Role = Literal["learning", "handling", "incidental", "command"]
Ignored = Callable[[Any, Any], str | bool | None]
MOST_ENTRIES = 1_000  # in a list of sizes
_COUNT = re.compile(r"([+-]?\d[\d_]*\.?\d*(?:[eE]\+?\d{1,2})?)([kKM]?)")
_MULTIPLIER = {"": 1, "k": 1_000, "K": 1_000, "M": 1_000_000}


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    changeable: bool = False,
    role: Role = "learning",
    code: bool = False,
    ignored: Ignored | None = None,
    before: Any = None,
    search: str | Sequence[Any] | None = None,
) -> Any:
    """A config field, with all that the toolkit needs to know about it.

    `changeable` ones may differ on resume. `code` ones may name code, which is not imported unasked.
    `ignored(config, run)` returns why the setting has no effect in that run, or something false.
    `before` is its value for runs that were stored before it existed, if that is not its default.
    `role` is for sweeps and comparisons: `learning` settings tell experiments apart, `handling` ones do only
    where seeds repeat, `incidental` ones never do, and `command` ones are not stored.
    `search` is what a sweep's `--search` tries: a list, `"LOW:HIGH"` or `"LOW:HIGH:log"`.
    """
    metadata: dict[str, Any] = {
        "help": help,
        "least": least,
        "above": above,
        "most": most,
        "changeable": changeable,
    }
    facts = {"role": role != "learning" and role, "code": code, "ignored": ignored, "search": search}
    metadata |= {name: fact for name, fact in facts.items() if fact}  # the others are inherited
    metadata |= {} if before is None else {"before": before}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    type: Any
    default: Any
    help: str = ""
    least: float | None = None
    above: float | None = None
    most: float | None = None
    changeable: bool = False
    role: Role = "learning"
    code: bool = False
    ignored: Ignored | None = None
    before: Any = None
    search: str | Sequence[Any] | None = None
    group: str = ""
    is_hidden: bool = False

    def check(self, value: Any) -> Any:
        """`value` as this setting's type. Text, as flags give it, is parsed."""
        if self.name in ("env", "eval_env") and hasattr(value, "step") and not isinstance(value, type):
            raise InputError(
                f"{self.name} is an env, and a run needs to make several. Pass its id, or what makes it: "
                f"{self.name}=lambda: {_how_made(value)}."
            )
        try:
            value = _convert(self.type, value)
        except _Expected as expected:
            raise InputError(f"{flag(self.name)} must be {expected}, not {value!r}.") from None
        except _Unsupported:
            raise InputError(
                f"The setting {self.name} has the type {self.type}, which flags and TOML cannot give. Use "
                "int, float, bool, str, Path, dict or a Literal; a tuple or list of one; or one | None."
            ) from None
        if isinstance(value, tuple | list) and self.most is not None and len(value) > MOST_ENTRIES:
            raise InputError(f"{flag(self.name)} takes at most {MOST_ENTRIES:,} values, not {len(value):,}.")
        for number in value if isinstance(value, tuple | list) else [value]:
            if isinstance(number, int | float):
                self._check_range(number)
        return value

    def _check_range(self, number: float) -> None:
        if self.least is not None and number < self.least:
            raise InputError(f"{flag(self.name)} must be at least {self.least}, not {number}.")
        if self.above is not None and number <= self.above:
            raise InputError(f"{flag(self.name)} must be above {self.above}, not {number}.")
        if self.most is not None and number > self.most:
            raise InputError(f"{flag(self.name)} must be at most {self.most:,}, not {number:,}.")


def _how_made(env: Any) -> str:
    if spec := getattr(env, "spec", None):
        return f"gymnasium.make({getattr(spec, 'id', '...')!r})"
    return f"{type(getattr(env, 'unwrapped', env)).__name__}(...)"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@functools.cache
def settings_of(config_class: type) -> dict[str, Setting]:
    """A class's settings. One that only overrides a default keeps its parent's help and range."""
    hints = typing.get_type_hints(config_class)
    settings = {}
    for field in dataclasses.fields(config_class):
        owners = [c for c in config_class.__mro__ if field.name in inspect.get_annotations(c)]
        declared = (vars(owner).get("__dataclass_fields__", {}).get(field.name) for owner in owners[::-1])
        metadata = {key: fact for own in declared if own for key, fact in own.metadata.items()}
        default = field.default_factory() if callable(field.default_factory) else field.default
        group = vars(owners[-1]).get("_title", "Algorithm")
        settings[field.name] = Setting(field.name, hints[field.name], default, **metadata, group=group)
    for name, reason in reasons_against(config_class).items():
        if name in settings:  # a base has it, so stored runs do too
            ignored = functools.partial(_always, reason)
            settings[name] = dataclasses.replace(settings[name], ignored=ignored, is_hidden=True)
    return settings


def reasons_against(config_class: type) -> Mapping[str, str]:
    return getattr(config_class, "without", {})


def _always(reason: str, config: Any, run: Any) -> str:
    return reason


def refuse_with_reason(name: str, reasons: Mapping[str, str]) -> None:
    if name in reasons:
        raise InputError(f"This recipe has no {flag(name)}, because {reasons[name]}.")


def check_all(config_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    settings = settings_of(config_class)
    checked = {}
    for key, value in values.items():
        name = next((own for own in settings if own.lower() == key.lower().replace("-", "_")), key)
        if name not in settings:
            refuse_with_reason(name, reasons_against(config_class))
            raise InputError(
                f"There is no setting {key!r}.{hint_for(name, settings) or suggest(name, settings)}"
            )
        if name in checked:
            raise InputError(f"{name} is given twice, with dashes and with underscores. Keep one.")
        checked[name] = settings[name].check(value)
    return checked


class _Expected(Exception):
    pass


class _Unsupported(Exception):
    pass


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if type(None) in arguments and (
            value is None or (isinstance(value, str) and value.lower() == "none")
        ):
            return None
        if callable(value) and any(typing.get_origin(option) is Callable for option in arguments):
            return value
        return _convert(arguments[0], value)
    if origin is Literal:
        # TOML users write `compile = true` for a choice between on and off.
        value = ("on" if value else "off") if isinstance(value, bool) and "on" in arguments else value
        choices = {str(choice).lower(): choice for choice in arguments}
        if value in arguments:
            return value
        if (word := str(value).strip().lower()) not in choices:
            raise _Expected("one of " + ", ".join(map(str, arguments)))
        return choices[word]
    if origin in (tuple, list) and arguments:
        items = value if isinstance(value, list | tuple) else [value]
        return origin(_convert(arguments[0], item) for item in items)
    if (origin or kind) not in _CONVERTERS:
        raise _Unsupported
    return _CONVERTERS[origin or kind](value)


def _to_int(value: Any) -> int:
    number = value
    is_grouped = re.fullmatch(r"\d{1,3}\.000", str(value).strip())  # 100.000 may be a hundred thousand
    if isinstance(value, str) and not is_grouped and (match := _COUNT.fullmatch(value.strip())):
        number = Decimal(match[1].replace("_", "")) * _MULTIPLIER[match[2]]
    is_number = isinstance(number, numbers.Real | Decimal) and not isinstance(number, bool)
    if not is_number or not -(2**63) <= number < 2**63 or number != int(number):
        raise _Expected("a whole number, such as 8, 1e6 or 1M")
    return int(number)


def _to_float(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise _Expected(
            "a number, with a point as its decimal mark" if "," in str(value) else "a number"
        ) from None
    if isinstance(value, bool) or not math.isfinite(number):
        raise _Expected("a finite number")
    return number


def _to_bool(value: Any) -> bool:
    value = parse_literal(value) if isinstance(value, str) else value
    if not isinstance(value, bool):
        raise _Expected("true or false")
    return value


def _to_str(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise _Expected("text")
    return os.fspath(value)


def _to_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, list | tuple) or not all("=" in str(pair).lstrip()[1:] for pair in value):
        raise _Expected("a list of key=value pairs")
    pairs = (str(pair).split("=", 1) for pair in value)
    parsed = {}
    for key, text in pairs:
        parsed[key.strip()] = value = parse_literal(text)
        if value is text and (doubt := doubt_about(text)):
            notice(f"warning: {key}={text} is passed as text. {doubt}.")
    return parsed


_CONVERTERS: dict[Any, Callable[[Any], Any]] = {
    int: _to_int,
    float: _to_float,
    bool: _to_bool,
    str: _to_str,
    dict: _to_dict,
    Path: lambda value: Path(_to_str(value)),
}
