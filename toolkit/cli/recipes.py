"""`toolkit list` and `toolkit copy`. They read the recipes as text, and import none."""

import ast
import re
from collections.abc import Sequence
from importlib import resources

from toolkit.cli.arguments import parse_command
from toolkit.config.fields import Setting
from toolkit.config.presets import presets_of
from toolkit.errors import InputError, suggest
from toolkit.files import user_path


def recipe_sources() -> dict[str, str]:
    files = sorted(resources.files("toolkit.recipes").iterdir(), key=lambda file: file.name)
    scripts = (file for file in files if file.name.endswith(".py") and not file.name.startswith("_"))
    return {file.name.removesuffix(".py"): file.read_text("utf-8") for file in scripts}


def require_recipe(name: str) -> str:
    known = recipe_sources()
    if name not in known:
        raise InputError(f"There is no recipe {name!r}.{suggest(name, known)} There are: {', '.join(known)}.")
    return name


def list_command(arguments: Sequence[str]) -> None:
    if set(arguments) - {"-h", "--help"}:
        raise InputError("`toolkit list` takes no arguments.")
    for name, source in recipe_sources().items():
        print(f"{name}: {(ast.get_docstring(ast.parse(source)) or '').splitlines()[0]}")
        for preset, values in presets_of(name).items():
            print(f"    --preset {preset:<20} {values.get('env', '')}")


def copy_command(arguments: Sequence[str]) -> None:
    to = Setting("to", str | None, None, "The new file. By default my_RECIPE.py.")
    name, given = parse_command("copy", "RECIPE", [to], arguments)
    require_recipe(name)
    path = user_path(given.get("to") or f"my_{name}.py")
    # A name of its own keeps `toolkit resume` from continuing the copy's runs with the original's code.
    own = re.sub(r"\W", "_", path.stem)
    own = f"my_{own}" if own in recipe_sources() else own
    declaration = f'    recipe = "{name}"\n'
    source = recipe_sources()[name].replace(declaration, f'    recipe = "{own}"\n    presets = "{name}"\n')
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another file with --to.") from None
    print(path)
