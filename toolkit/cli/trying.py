"""`toolkit check`."""

import shlex
from collections.abc import Sequence

import toolkit
from toolkit.cli.arguments import parse_command
from toolkit.config import RunConfig
from toolkit.config.fields import settings_of
from toolkit.errors import InputError, printable


def check_command(arguments: Sequence[str]) -> None:
    settings = [
        setting
        for name, setting in settings_of(RunConfig).items()
        if name == "env_timeout"
        or (setting.group in ("Env", "Navigation", "Normalisers", "Network") and name != "env")
    ]
    env, given = parse_command("check", "ENV", settings, arguments)
    report = toolkit.check_env(env, **given)
    print(report)
    if report.errors:
        raise InputError(f"{env} cannot be trained on until the errors above are fixed.")
    print(printable(f"Train on it with: {shlex.join(['toolkit', 'train', '--env', *arguments])}"))
