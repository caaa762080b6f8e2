"""Parsing shared by the commands."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from toolkit.config.fields import Setting, settings_of
from toolkit.errors import InputError


def parse_command(
    command: str, subject: str, settings: Sequence[Setting], arguments: Sequence[str]
) -> tuple[str, dict[str, Any]]:
    """The word after the command, and the flags that were typed, checked."""
    has_subject = bool(arguments) and not arguments[0].startswith("-")
    usage = f"toolkit {command} {subject}"
    if not has_subject and not {"-h", "--help"} & set(arguments):
        raise InputError(f"{subject} comes first: {usage} [FLAGS].")
    given = checked_flags(settings, arguments[has_subject:], usage)
    return arguments[0], given


def checked_flags(settings: Sequence[Setting], arguments: Sequence[str], usage: str) -> dict[str, Any]:
    from toolkit.config.flags import given_flags

    given = given_flags(settings, arguments, usage)
    by_name = {setting.name: setting for setting in settings}
    return {name: by_name[name].check(value) for name, value in given.items()}


def run_settings(*names: str) -> list[Setting]:
    """Flags that mean here what they mean in training, and that default to the run's own values."""
    from toolkit.config import RunConfig

    return [as_override(settings_of(RunConfig)[name]) for name in names]


def as_override(setting: Setting) -> Setting:
    keeps_default = setting.type is bool or isinstance(setting.default, dict | tuple)
    return setting if keeps_default else dataclasses.replace(setting, default="as in the run")
