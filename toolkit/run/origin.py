"""What a run was started from: the user's code, their repository, the command and the env's packages."""

import functools
import inspect
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from toolkit.config.base import BaseConfig, tuned_preset
from toolkit.config.user_code import import_callable, is_our_file
from toolkit.config.versions import digest, version_of
from toolkit.envs import EnvSource
from toolkit.envs.facts import innermost

Start = dict[str, Any]
"""An entry of `starts` in summary.json."""
_GIT = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false")
_INSTALLED = ("site-packages", "dist-packages")


class Piece(NamedTuple):
    """What a run uses of one file."""

    file: str
    source: bytes
    entries: list[str]

    @property
    def version(self) -> str:
        return version_of(self.source, self.entries, [Path(self.file).parent, Path.cwd()])

    @property
    def copy(self) -> str:
        return f"code/{digest(self.source)}/{Path(self.file).name}"


class Origin:
    """The files are read now, as the run begins, because the user may go on editing them."""

    def __init__(self, config: BaseConfig, caller: FrameType, env: EnvSource) -> None:
        """`caller` made the `Run`."""
        self._config = config
        self._pieces = recipe_pieces(config, caller.f_globals, caller.f_code.co_name)
        makers = [env.maker.creator, type(innermost(env.trial))]
        self._packages = _packages(makers)
        self._add("env", makers[0])
        self._add("env class", makers[1])
        for number, wrapper in enumerate(config.wrappers, 1):
            self._add(f"wrapper {number}", _imported(wrapper))
        for name in ("network", "encoder"):
            self._add(name, _imported(getattr(config, name, None)))

    def add_policy(self, make_policy: Any) -> None:
        self._add("policy", make_policy)

    def copies(self) -> dict[str, bytes]:
        """The sources to keep, by their place in the run folder."""
        return {piece.copy: piece.source for role, piece in self._pieces.items() if _is_kept(role)}

    def start(self, frames: int) -> Start:
        code = {
            role: {"file": Path(piece.file).name, "version": piece.version}
            | ({"copy": piece.copy} if _is_kept(role) else {})
            for role, piece in self._pieces.items()
        }
        return {
            "frames": frames,
            "command": None if "ipykernel" in sys.modules else _command(),
            "preset": tuned_preset(self._config),
            "code": code,
            "repository": _repository([piece.file for piece in self._pieces.values()]),
            "packages": self._packages,
        }

    def _add(self, role: str, thing: Any) -> None:
        if piece := piece_of(thing, self._config):
            self._pieces[role] = piece


def recipe_pieces(config: BaseConfig, home: Mapping[str, Any], loop: str) -> dict[str, Piece]:
    """The file with the function `loop`, whose globals are `home`, or else the file with the `Config`."""
    file = own if _is_users(own := home.get("__file__") or "") else config._script
    piece = _piece(file, [loop, type(config).__name__], config)
    return {"recipe": piece} if piece else {}


def piece_of(thing: Any, config: BaseConfig | None = None) -> Piece | None:
    """Of a function or a class, if it is in a file of the user's."""
    thing = _bare(thing)
    name = getattr(thing, "__name__", "")
    # What came by cloudpickle has no module and no file name in its code, but its globals know the file.
    if inspect.isfunction(thing):
        entry = name if name.isidentifier() else str(thing.__code__.co_firstlineno)
        return _piece(thing.__globals__.get("__file__"), [entry], config)
    if not inspect.isclass(thing):
        return None
    files = [own.__globals__.get("__file__") or "" for own in vars(thing).values() if inspect.isfunction(own)]
    files.insert(0, getattr(sys.modules.get(thing.__module__), "__file__", None) or "")
    return _piece(next(filter(os.path.isfile, files), None), [name], config)


def versions(start: Mapping[str, Any]) -> dict[str, str]:
    return {role: own["version"] for role, own in start["code"].items()}


def _imported(own: Any) -> Any:
    """A wrapper's name may have arguments after it."""
    name = re.sub(r"\(.*\)$", "", own) if isinstance(own, str) else ""
    return import_callable(name, "the flag that names it") if ":" in name else own


def _is_kept(role: str) -> bool:
    return role in ("recipe", "policy", "env", "env class")


def _bare(thing: Any) -> Any:
    thing = inspect.unwrap(thing)
    return _bare(thing.func) if isinstance(thing, functools.partial) else thing


def _piece(file: str | None, entries: list[str], config: BaseConfig | None) -> Piece | None:
    if not file or not _is_users(file):
        return None
    file = os.path.abspath(file)
    if config and file == config._script and config._source:
        return Piece(file, config._source, entries)
    with suppress(OSError):
        return Piece(file, Path(file).read_bytes(), entries)
    return None


def _is_users(file: str) -> bool:
    path = Path(file).resolve()
    is_installed = set(_INSTALLED) & set(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))
    return path.suffix == ".py" and path.is_file() and not is_installed and not is_our_file(path)


def _command() -> list[str]:
    program = Path(sys.argv[0] if sys.argv else "")
    return [program.parent.name if program.name == "__main__.py" else program.name, *sys.argv[1:]]


def _repository(files: list[str]) -> dict[str, Any] | None:
    """That of the first file, or else of the working folder. It is not clean if a file is not in it."""

    def git(*words: str) -> subprocess.CompletedProcess[bytes]:
        folder = os.path.dirname(files[0]) if files else None
        return subprocess.run([*_GIT, *words], cwd=folder, capture_output=True, timeout=10)

    with suppress(OSError, subprocess.TimeoutExpired):
        if (head := git("rev-parse", "--verify", "HEAD")).returncode == 0:
            has_all = not files or git("ls-files", "--error-unmatch", "--", *files).returncode == 0
            changes = git("status", "--porcelain", "--untracked-files=no")
            is_clean = has_all and not changes.returncode and not changes.stdout
            return {"commit": head.stdout.decode().strip(), "clean": is_clean}
    return None


def _packages(makers: list[Any]) -> dict[str, str]:
    """Those that define the env or its bases, and those that their modules import."""
    owners = [base for maker in map(_bare, makers) for base in getattr(maker, "__mro__", [maker])]
    names = {name.partition(".")[0] for owner in owners for name in _modules_around(owner)}
    found = {name: _installed_version(name) for name in sorted(names - sys.stdlib_module_names - {"toolkit"})}
    return {name: version for name, version in found.items() if version}


def _modules_around(owner: Any) -> Iterator[str]:
    yield (home := str(getattr(owner, "__module__", "")))
    module = None if home in sys.stdlib_module_names else sys.modules.get(home)
    for value in list(getattr(owner, "__globals__", vars(module) if module else {}).values()):
        if inspect.ismodule(value):
            yield value.__name__
        elif inspect.isclass(value) or inspect.isfunction(value):
            yield str(value.__module__)


@functools.cache
def _installed_version(name: str) -> str | None:
    """`packages_distributions` would find more names, but takes a second."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.version(name)
    version = vars(sys.modules[name]).get("__version__") if name in sys.modules else None
    return version if isinstance(version, str) else None
