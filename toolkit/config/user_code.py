"""Importing the code that a user names as `module:attribute` or `file.py:attribute`."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from toolkit.config.toml import simplified
from toolkit.errors import InputError, suggest
from toolkit.files import user_path


def import_module(where: str, flag: str) -> ModuleType:
    where = str(user_path(where)) if _is_file(where) else where
    if _is_file(where) and not os.path.isfile(where):
        raise InputError(f"There is no file {where}. Check the path in {flag}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` looks there, but an installed command does not
    try:
        return _load_file(os.path.abspath(where)) if _is_file(where) else importlib.import_module(where)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {where}: {error}. Install it, or check {flag}.") from None


def import_callable(name: str, flag: str) -> Callable[..., Any]:
    """The callable, in a form that can be sent to other processes."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise InputError(f"{flag} takes module:callable or file.py:callable, not {name!r}.")
    module = import_module(where, flag)
    if not callable(found := getattr(module, attribute, None)):
        raise InputError(f"{where} has no callable {attribute!r}.{suggest(attribute, callables_in(module))}")
    return _InFile(os.path.abspath(user_path(where)), attribute) if _is_file(where) else found


def name_of(function: Callable[..., Any]) -> str:
    """The name by which `import_callable` finds `function` from any folder, or a placeholder."""
    function = function.__wrapped__ if isinstance(function, _InFile) else function
    name, home = getattr(function, "__qualname__", "<object>"), getattr(function, "__globals__", {})
    module, file = getattr(function, "__module__", ""), home.get("__file__")
    file = file or getattr(sys.modules.get(module), "__file__", None)
    if not name.isidentifier() or not file:
        return simplified(function)
    if Path(file).resolve().parent == _recipes_folder():
        return f"toolkit.recipes.{Path(file).stem}:{name}"  # also when it runs as a script
    return f"{module}:{name}" if "." in module else f"{os.path.abspath(file)}:{name}"


def script_of(module: ModuleType | None) -> str | None:
    """The file of a user's module. The toolkit's own modules, and a notebook, have none."""
    file = getattr(module, "__file__", None)
    if not file or not _is_file(file):
        return None
    return None if is_our_file(file) else os.path.abspath(file)


def is_our_file(file: str | Path) -> bool:
    folder = Path(file).resolve().parent
    return folder == _recipes_folder() or folder.is_relative_to(Path(__file__).resolve().parent.parent)


def defines_recipe(file: str) -> bool:
    """Whether a script has a `Config` and a `train` of its own. It is read, and not run."""
    with suppress(OSError, SyntaxError, ValueError):
        names = {getattr(node, "name", None) for node in ast.parse(Path(file).read_bytes()).body}
        return names >= {"Config", "train"}
    return False


def open_recipe(recipe: str | ModuleType) -> Any:
    """A built-in one by its name, or a user's by its file or as a module."""
    module = recipe
    if isinstance(recipe, str) and _is_file(recipe):
        module = import_module(recipe, "RECIPE")
    elif (
        isinstance(recipe, str)
        and recipe.isidentifier()
        and importlib.util.find_spec(f"toolkit.recipes.{recipe}")
    ):
        module = importlib.import_module(f"toolkit.recipes.{recipe}")
    if not (hasattr(module, "Config") and hasattr(module, "train")):
        raise InputError(
            f"{recipe} is not a recipe. See `toolkit list`, or name a file with Config and train."
        )
    return module


def _recipes_folder() -> Path:
    return Path(str(resources.files("toolkit.recipes"))).resolve()


def callables_in(module: ModuleType) -> list[str]:
    return [name for name, _ in inspect.getmembers(module, callable)]


class _InFile:
    """No other process can import a file's module by name, so each one loads the file."""

    def __init__(self, path: str, attribute: str) -> None:
        self._path, self._attribute = path, attribute

    @property
    def __wrapped__(self) -> Any:  # `inspect.signature` follows this
        return getattr(_load_file(self._path), self._attribute)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)


def _is_file(where: str) -> bool:
    return where.endswith(".py")


@functools.cache
def _load_file(path: str) -> ModuleType:
    name = f"{Path(path).stem}_{hashlib.sha256(path.encode()).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(path))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # for its networks, and the envs that it registers
    return module
