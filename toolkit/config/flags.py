"""A config from command-line flags."""

import argparse
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from toolkit.config.base import BaseConfig
from toolkit.config.fields import Setting, flag, refuse_with_reason, settings_of
from toolkit.config.foreign import hint_for
from toolkit.errors import InputError, suggest

ConfigT = TypeVar("ConfigT", bound=BaseConfig)
FILE = Setting("config", str | None, None, "A TOML file of settings. Flags win over it.")


def parse_flags(config_class: type[ConfigT], arguments: Sequence[str], program: str) -> ConfigT:
    settings = settings_of(config_class)
    for word in arguments:
        name = word.partition("=")[0].removeprefix("--").replace("-", "_")
        if word.startswith("--") and name not in settings:
            refuse_with_reason(name, config_class.without)
    given = given_flags([*settings.values(), FILE], arguments, program)
    file = given.pop("config", None)
    return config_class.from_file(file, **given) if file else config_class(**given)


def given_flags(settings: Sequence[Setting], arguments: Sequence[str], program: str) -> dict[str, Any]:
    """Only the flags that were typed, still as text: `Setting.check` parses every source alike."""
    parser = _Parser(program, f"{program} [FLAGS]", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    groups: dict[str, Any] = {"": parser}
    for setting in sorted(settings, key=lambda setting: setting.group != "Algorithm"):
        if setting.group not in groups:
            groups[setting.group] = parser.add_argument_group(setting.group)
        text = f"{setting.help} (default: {shown_default(setting)})".replace("%", "%%")
        if setting.is_hidden:
            text = argparse.SUPPRESS
        groups[setting.group].add_argument(flag(setting.name), help=text, **_form(setting))
    return vars(parser.parse_args(list(_normalized(settings, arguments, program))))


def shown_default(setting: Setting) -> str:
    value = setting.default
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        value = " ".join(map(str, value))
    return "none" if value in (None, "", {}) else str(value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _normalized(settings: Sequence[Setting], arguments: Sequence[str], program: str) -> Iterator[str]:
    """With dashes in every flag, and in the form in which argparse takes values such as -1e3."""
    known = {flag(s.name): s for s in settings}
    known |= {flag(f"no_{s.name}"): s for s in settings if s.type is bool}
    words = list(arguments)
    while words:
        name, equals, value = (word := words.pop(0)).partition("=")
        if not word.startswith("--") or word == "--help":
            yield word
        elif (name := name.replace("_", "-")) not in known and (name := name.lower()) not in known:
            hint = hint_for(name[2:].replace("-", "_"), {s.name for s in settings}, flag)
            raise InputError(
                f"There is no flag {name}.{hint or suggest(name, known)} See `{program} --help`."
            )
        elif _takes_many(known[name].type):
            yield from [name, value] if equals else [name]
        elif not equals and known[name].type is not bool and words and not words[0].startswith("--"):
            yield f"{name}={words.pop(0)}"
        else:
            yield name + equals + value


def _takes_many(kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    return _takes_many(arguments[0]) if type(None) in arguments else (origin or kind) in (tuple, list, dict)


def _form(setting: Setting) -> dict[str, Any]:
    if setting.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if not _takes_many(setting.type):
        return {"metavar": _metavar(setting.type)}
    # Names and pairs add up when a flag is repeated. Widths and activations describe one network.
    adds = _metavar(setting.type) in ("TEXT", "KEY=VALUE") or setting.name in ("seeds", "with")
    return {"metavar": _metavar(setting.type), "nargs": "*", "action": "extend" if adds else "store"}


def value_form(kind: Any) -> str:
    if kind is bool:
        return ""
    return f"{_metavar(kind)} ..." if _takes_many(kind) else _metavar(kind)


def _metavar(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "|".join(map(str, arguments))
    if (origin or kind) is dict:
        return "KEY=VALUE"
    return _metavar(arguments[0]) if arguments else {int: "N", float: "X"}.get(kind, "TEXT")
