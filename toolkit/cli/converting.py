"""`toolkit import` and `toolkit scenes`."""

import inspect
from collections.abc import Callable, Sequence

import toolkit
from toolkit.cli.arguments import checked_flags, parse_command
from toolkit.config.fields import Setting, settings_of
from toolkit.config.groups import EnvSettings
from toolkit.errors import InputError


def import_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("out", str, None, "The new run folder."),
        Setting("env", str, None, "For a Stable-Baselines3 model: its env."),
        Setting(
            "statistics", str | None, None, "For a Stable-Baselines3 model: its VecNormalize file, or none."
        ),
        *(own for name, own in settings_of(EnvSettings).items() if name not in ("env", "env_backend")),
    ]
    file, given = parse_command("import", "FILE", settings, arguments)
    if "out" not in given:
        raise InputError("Name the new run folder with --out.")
    if "statistics" in given:
        given["statistics"] = given["statistics"] or "none"
    print(f"Run: {toolkit.import_checkpoint(file, **given)}")


def scenes_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("out", str, None, "The folder to write to."),
        Setting(
            "plans", str | None, None, "A folder of floor plans: .npy or .csv lists of (x, z) to stand at."
        ),
        Setting(
            "views", str | None, None, "A folder of pictures, with a poses.csv of file, x, z and heading."
        ),
        Setting("cell", float | None, None, "The spacing of those. By default it is worked out.", above=0),
        Setting("count", int, 2, "How many rooms to generate.", least=1, most=1_000),
        Setting("size", int, 6, "Cells along their walls. Each free cell is four states.", least=2, most=20),
        Setting("features", str, "128", "resnet50, or the width of a fixed random layer over a view."),
        Setting("hold_out", int, 0, "Put this many in OUT/held-out, for evaluation alone.", least=0),
        Setting("seed", int, 0, "Seeds the rooms, and the colours of a plan's walls.", least=0),
    ]
    given = checked_flags(settings, arguments, "toolkit scenes")
    given = {name: value for name, value in given.items() if value is not None}
    if "out" not in given:
        raise InputError("Name the folder to write to with --out.")
    from toolkit import envs

    makers: dict[str, Callable[..., list]] = {
        "plans": envs.scenes_from_plans,
        "views": envs.scenes_from_views,
    }
    source = next((name for name in makers if name in given), "")
    make = makers.get(source, envs.generate_scenes)
    for name in (name for name in given if name not in inspect.signature(make).parameters):
        reason = f"does not go with --{source}" if source else "is for --plans or --views"
        raise InputError(f"--{name} {reason}. Leave it out.")
    print(*make(**given), sep="\n")
