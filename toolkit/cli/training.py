"""`toolkit train` and `toolkit resume`."""

import gc
import itertools
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit.cli.arguments import as_override, parse_command, run_settings
from toolkit.cli.recipes import recipe_sources, require_recipe
from toolkit.config.base import require_trust, settings_of_run
from toolkit.config.fields import Setting, check_all, flag, settings_of
from toolkit.config.presets import built_in_file
from toolkit.config.toml import from_stored, layered, read_toml
from toolkit.config.user_code import open_recipe
from toolkit.errors import InputError, notice
from toolkit.files import user_path
from toolkit.parallel import forkserver

_RECIPE = Setting("recipe", str | None, None, "The file of your own recipe, if the run was made by one.")


def train_command(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        known = ", ".join(recipe_sources())
        usage = (
            f"toolkit train RECIPE [FLAGS], where RECIPE is your FILE.py or one of: {known}. "
            "Or `toolkit train --env ID [FLAGS]`, which picks one."
        )
        if {"-h", "--help"} & set(arguments):
            return print(f"{usage}\nSee a recipe's flags with `toolkit train RECIPE --help`.")
        if "--env" not in _typed(arguments):
            raise InputError(f"RECIPE comes first: {usage}")
        arguments = [_picked_recipe(arguments), *arguments]
    name, *flags = arguments
    if not name.endswith(".py"):
        require_recipe(name)
    if _expects_workers(name, flags):
        forkserver.start()  # it imports torch on another core while this process does
    recipe = _import_recipe(name)
    from toolkit.run import main

    main(recipe.Config, recipe.train, flags, f"toolkit train {name}")


def _picked_recipe(flags: Sequence[str]) -> str:
    forkserver.start()
    _import_recipe("ppo")
    from toolkit.config.flags import FILE, given_flags
    from toolkit.experiments.choosing import CONFIGS, choose_for
    from toolkit.store.folder import RunFolder

    settings = {name: own for config in CONFIGS.values() for name, own in settings_of(config).items()}
    try:
        given = given_flags([*settings.values(), FILE], flags, "toolkit train RECIPE")
    except InputError as error:
        raise InputError(f"{error} With no RECIPE, the flags are those of {', '.join(CONFIGS)}.") from None
    file = given.pop("config", None)
    given = {name: settings[name].check(value) for name, value in given.items()}
    if given.get("resume") and given.get("out") and (begun := RunFolder(given["out"]).read_summary()):
        return require_recipe(str(begun["recipe"]))  # the clock might pick another this time
    if file:
        given = {
            name: settings[name].check(own) for name, own in read_toml(file).items() if name in settings
        } | given
    recipe, reason = choose_for(given)
    notice(f"Chose {recipe}, as {reason}.")
    return recipe


def resume_command(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        flags = [*run_settings("frames", "device", "env", "out", "trust_code"), _RECIPE]
        parse_command("resume", "RUN", flags, arguments)
    from toolkit.run.script import report
    from toolkit.store.folder import RunFolder, open_checkpoint

    checkpoint = open_checkpoint(arguments[0])
    recipe = _import_recipe(_recipe_of(checkpoint, arguments))
    settings = settings_of(recipe.Config).values()
    changeable = [as_override(s) for s in settings if s.changeable and s.name not in ("preset", "resume")]
    fixed = {flag(prefix + s.name) for s in settings if not s.changeable for prefix in ("", "no_")}
    for word in fixed & {word.partition("=")[0] for word in arguments}:
        raise InputError(f"{word} cannot change on resume. Start a new run, with --init-from this one.")
    run, given = parse_command("resume", "RUN", [*changeable, _RECIPE], arguments)
    given.pop("recipe", None)
    path = user_path(run)
    own = RunFolder(path if path.is_dir() else _folder_of(path, checkpoint["pages"]))
    is_last = path.is_dir() or [last.resolve() for last in own.checkpoints()[-1:]] == [path.resolve()]
    out = RunFolder(given.get("out") or own.path)
    in_place = is_last and out.path.resolve() == own.path.resolve()
    if not in_place and not given.get("out"):
        raise InputError(f"{run} is not a run's last checkpoint. Name a new folder for it with --out.")
    stored = from_stored(checkpoint["config"])
    if is_last and own.config.exists():  # the user may have edited it
        stored |= check_all(recipe.Config, read_toml(own.config))
    stored = settings_of_run(recipe.Config, stored)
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


def _recipe_of(checkpoint: dict[str, Any], arguments: Sequence[str]) -> str:
    """A file that only the checkpoint names is not imported unasked."""
    if named := _typed(arguments).get("--recipe"):
        return named
    name, file = checkpoint["recipe"], checkpoint["recipe_file"]
    maker = str(checkpoint["model"].get("network", "toolkit.recipes."))
    if file is None and name in recipe_sources() and maker.startswith("toolkit.recipes."):
        return name
    if file is None:
        raise InputError(
            f"This run was made by a script of your own ({name}). Name it with --recipe FILE.py."
        )
    if "--trust-code" not in arguments:
        raise InputError(
            f"This run's recipe, {file!r}, is code that would be imported. "
            "Name it again with --recipe, or pass --trust-code."
        )
    return file


def _typed(arguments: Sequence[str]) -> dict[str, str]:
    """Each word with the one after it, which for a flag is its value."""
    return dict(itertools.pairwise(part for word in arguments for part in word.split("=", 1)))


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
    """Known before torch is imported. A preset or a config file may change it, which costs only time."""
    typed = _typed(flags)
    if {"-h", "--help"} & set(flags):
        return False
    if typed.get("--ranks", "1") != "1":
        return True
    if "--collector" in typed:
        return typed["--collector"] in ("async", "sync", "server", "torchrl")
    return not name.endswith(".py") and bool(built_in_file(name).get("starts_workers"))


def _import_recipe(name: str) -> ModuleType:
    gc.disable()  # torch's import makes a million objects and frees almost none
    try:
        return open_recipe(name)
    finally:
        gc.freeze()
        gc.enable()
