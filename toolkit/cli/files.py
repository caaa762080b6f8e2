"""`toolkit import` and `toolkit scenes`."""

from collections.abc import Sequence

import toolkit
from toolkit.cli.arguments import checked_flags, parse_command
from toolkit.config.fields import Setting, settings_of
from toolkit.config.groups import EnvSettings
from toolkit.errors import InputError


def import_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("out", str, None, "The new run folder."),
        Setting("env", str, None, "For a Stable-Baselines3 model: its env."),
        Setting("statistics", str | None, None, "For a Stable-Baselines3 model: its VecNormalize file."),
        *(own for name, own in settings_of(EnvSettings).items() if name not in ("env", "env_backend")),
    ]
    file, given = parse_command("import", "FILE", settings, arguments)
    if "out" not in given:
        raise InputError("Name the new run folder with --out.")
    print(f"Run: {toolkit.import_checkpoint(file, **given)}")


def scenes_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("out", str, None, "The folder to write to."),
        Setting("count", int, 2, "How many rooms.", least=1, most=1_000),
        Setting("size", int, 6, "Cells along a wall. Each free cell is four states.", least=2, most=20),
        Setting("features", int, 128, "Width of a view's features.", least=1, most=65_536),
        Setting("seed", int, 0, "Seeds the rooms.", least=0),
    ]
    given = checked_flags(settings, arguments, "toolkit scenes")
    if "out" not in given:
        raise InputError("Name the folder to write to with --out.")
    from toolkit.envs import generate_scenes

    print(*generate_scenes(**given), sep="\n")
