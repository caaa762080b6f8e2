"""`toolkit train` and `toolkit resume`."""

import gc
import importlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from toolkit.cli.arguments import as_override, parse_command, run_settings
from toolkit.cli.recipes import recipe_sources, require_recipe
from toolkit.config.base import require_trust, with_older_defaults
from toolkit.config.fields import check_all, flag, settings_of
from toolkit.config.files import from_stored, layered, read_toml, user_path
from toolkit.errors import InputError
from toolkit.parallel import forkserver


def train_command(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        usage = f"toolkit train RECIPE [FLAGS], where RECIPE is one of: {', '.join(recipe_sources())}."
        if {"-h", "--help"} & set(arguments):
            return print(f"{usage}\nSee a recipe's flags with `toolkit train RECIPE --help`.")
        raise InputError(f"RECIPE comes first: {usage}")
    name, *flags = arguments
    require_recipe(name)
    if _expects_workers(name, flags):
        forkserver.start()  # it imports torch on another core while this process does
    recipe = _import_recipe(name)
    from toolkit.run import main

    main(recipe.Config, recipe.train, flags, f"toolkit train {name}")


def resume_command(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        parse_command(
            "resume", "RUN", run_settings("frames", "device", "env", "out", "trust_code"), arguments
        )
    from toolkit.run.folder import RunFolder, open_checkpoint
    from toolkit.run.script import report

    checkpoint = open_checkpoint(arguments[0])
    maker = str(checkpoint["model"].get("network", "toolkit.recipes."))
    if checkpoint["recipe"] not in recipe_sources() or not maker.startswith("toolkit.recipes."):
        raise InputError(
            f"This run was made by a script of your own ({checkpoint['recipe']}). "
            "Run that script with --resume and the run's folder as --out."
        )
    recipe = _import_recipe(checkpoint["recipe"])
    settings = settings_of(recipe.Config).values()
    changeable = [as_override(s) for s in settings if s.changeable and s.name not in ("preset", "resume")]
    fixed = {flag(prefix + s.name) for s in settings if not s.changeable for prefix in ("", "no_")}
    for word in fixed & {word.partition("=")[0] for word in arguments}:
        raise InputError(f"{word} cannot change on resume. Start a new run, with --init-from this one.")
    run, given = parse_command("resume", "RUN", changeable, arguments)
    path = user_path(run)
    own = RunFolder(path if path.is_dir() else _folder_of(path, checkpoint.get("pages", ())))
    is_last = path.is_dir() or [last.resolve() for last in own.checkpoints()[-1:]] == [path.resolve()]
    out = RunFolder(given.get("out") or own.path)
    in_place = is_last and out.path.resolve() == own.path.resolve()
    if not in_place and not given.get("out"):
        raise InputError(f"{run} is not a run's last checkpoint. Name a new folder for it with --out.")
    stored = with_older_defaults(recipe.Config, from_stored(checkpoint["config"]))
    if is_last and own.config.exists():  # the user may have edited it
        stored |= check_all(recipe.Config, read_toml(own.config))
    require_trust(stored, given, given.get("trust_code", False), recipe.Config)
    config = recipe.Config(**layered(stored, given) | {"out": out.path, "resume": True})
    if not in_place:
        out.start_from(checkpoint, own)
    try:
        report(recipe.train(config))
    except Exception:
        if not in_place and (out.read_summary() or checkpoint)["frames"] == checkpoint["frames"]:
            out.erase()
            out.release()
        raise


def _folder_of(checkpoint: Path, pages: Sequence[str]) -> Path:
    for file in (checkpoint, checkpoint.absolute(), checkpoint.resolve()):
        if file.parent.name == "checkpoints" and (file.parent.parent / "config.toml").exists():
            return file.parent.parent
    if pages:
        raise InputError(
            f"{checkpoint} is not in its run's checkpoints folder, so its replay memory cannot be found. "
            "Name it there, or take only its weights with --init-from."
        )
    return checkpoint.parent.parent


def _expects_workers(name: str, flags: Sequence[str]) -> bool:
    """A guess, from the text alone. A wrong one costs only time."""
    words = [part for word in flags for part in word.split("=", 1)]
    typed = dict(itertools.pairwise(words))
    declared = re.search(r'(?m)^    collector: .*= (?:setting\(\s*)?"(\w+)"', recipe_sources()[name])
    collector = typed.get("--collector", declared[1] if declared else "async")
    has_children = collector not in ("inline", "thread", "device", "ray") or typed.get("--ranks", "1") != "1"
    return has_children and not {"-h", "--help"} & set(words)


def _import_recipe(name: str) -> ModuleType:
    gc.disable()  # torch's import makes a million objects and frees almost none
    try:
        return importlib.import_module(f"toolkit.recipes.{name}")
    finally:
        gc.freeze()
        gc.enable()
