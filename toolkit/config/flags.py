"""A config from command-line flags."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from toolkit.config.base import RunConfig
from toolkit.config.fields import Setting, flag, settings_of
from toolkit.errors import InputError, suggest

ConfigT = TypeVar("ConfigT", bound=RunConfig)
FILE = Setting("config", str | None, None, "A TOML file of settings. Flags win over it.")


def parse_flags(config_class: type[ConfigT], arguments: Sequence[str], program: str) -> ConfigT:
    given = given_flags([*settings_of(config_class).values(), FILE], arguments, program)
    file = given.pop("config", None)
    return config_class.from_file(file, **given) if file else config_class(**given)


def given_flags(settings: Sequence[Setting], arguments: Sequence[str], program: str) -> dict[str, Any]:
    """Only the flags that were typed, still as text: `Setting.check` parses every source alike."""
    names = {flag(s.name): s.name for s in settings}
    names |= {flag(f"no_{s.name}"): s.name for s in settings if s.type is bool}
    typed = [word.split("=")[0].replace("_", "-") for word in arguments if word.startswith("--")]
    for word in typed:
        if word not in names and word != "--help":
            raise InputError(f"There is no flag {word}.{suggest(word, names)} See `{program} --help`.")
    fields = [(s.name, _annotation(s), dataclasses.field(default_factory=_default(s))) for s in settings]
    schema = dataclasses.make_dataclass("Flags", fields)
    parsed: Any = tyro.cli(schema, args=arguments, prog=program, description="")
    return {names[word]: getattr(parsed, names[word]) for word in typed}


def _default(setting: Setting) -> Any:
    return lambda: setting.default


def _annotation(setting: Setting) -> Any:
    described = tyro.conf.arg(help=setting.help.replace("%", "%%"))
    if setting.type is bool:
        return Annotated[bool, described]
    many = typing.get_origin(setting.type) in (tuple, dict)
    as_text: Any = PrimitiveConstructorSpec(
        nargs="*" if many else 1,
        metavar=_metavar(setting.type),
        instance_from_str=lambda words: list(words) if many else words[0],
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(item) for item in value] if many else [str(value)],
    )
    return Annotated[object, as_text, described]


def _metavar(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "|".join(arguments)
    if origin is dict:
        return "KEY=VALUE ..."
    if arguments:
        return _metavar(arguments[0]) + (" ..." if origin is tuple else "")
    return {int: "N", float: "X", str: "TEXT"}[kind]
