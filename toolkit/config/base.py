"""What every config does, and the order in which the sources of settings win."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from toolkit.config.budget import Share, within_budget
from toolkit.config.fields import Setting, check_all, flag, settings_of
from toolkit.config.groups import (
    OPEN_SPIEL,
    EnvSettings,
    MachineSettings,
    RecordSettings,
    TrainingSettings,
)
from toolkit.config.learning_groups import NetworkSettings
from toolkit.config.older import is_from_a_run, lends_network, upgraded
from toolkit.config.presets import loose_entries, pick_preset
from toolkit.config.toml import from_stored, is_placeholder, layered, read_toml, simplified, to_stored
from toolkit.config.user_code import script_of
from toolkit.errors import InputError
from toolkit.files import user_path


# Makes `Config(...)` lay its keywords over the preset, as flags are laid over it. A class's signature and
# docstring list its settings, for `help` and for completion.
class _Resolving(type):
    def __init__(cls, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Kept with the class, because a worker gets the class without its module.
        cls._script = script_of(sys.modules.get(cls.__module__))
        cls._source = b""  # as it was imported, because the file may be edited while a sweep goes on
        with suppress(OSError):
            cls._source = Path(cls._script or "").read_bytes()

    @property
    def __signature__(cls) -> inspect.Signature:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [inspect.Parameter(s.name, kind, default=s.default, annotation=s.type) for s in _settings(cls)]
        )

    @property
    def __doc__(cls) -> str:
        own = inspect.cleandoc(vars(cls).get("__doc__") or "A recipe's settings. A preset may change them.")
        return "\n".join([own, "", *(f"{s.name} = {s.default!r}: {s.help}" for s in _settings(cls))])

    @__doc__.setter
    def __doc__(cls, text: str | None) -> None:  # cloudpickle sets it, for a class from a script or notebook
        vars(type)["__doc__"].__set__(cls, text)

    def __call__(cls, **given: Any) -> Any:
        given = check_all(cls, given)
        out = user_path(given.get("out") or "")
        is_run = (out / "summary.json").exists() or (out / "checkpoints").exists()
        if given.get("resume") and given.get("out") and is_run and (out / "config.toml").exists():
            beneath = _read_settings(cls, out / "config.toml")
            require_trust(beneath, given, given.get("trust_code", False), cls)
            given["preset"] = "none"
        else:
            defaults = settings_of(cls)
            env = given.get("env", defaults["env"].default)
            name = given.get("preset", defaults["preset"].default)
            if name == "auto" and pick_preset(*_preset_sources(cls), name, env)[0] == "none":
                name = cls._preset_for_kind(given)  # type: ignore[attr-defined]
            given["preset"], preset = pick_preset(*_preset_sources(cls), name, env)
            try:
                preset = check_all(cls, preset)
            except InputError as error:
                raise InputError(f"In the preset {given['preset']}: {error}") from None
            beneath = preset | check_all(cls, _lent_settings(cls, given.get("init_from")))
        values = layered(beneath, given)
        return super().__call__(**_following_budget(cls, values) | values)


def _following_budget(config_class: type, values: Mapping[str, Any]) -> dict[str, int]:
    declared = settings_of(config_class)
    frames = values.get("frames", declared["frames"].default)
    return {name: own.default.of(frames) for name, own in declared.items() if isinstance(own.default, Share)}


def _preset_sources(config_class: Any) -> tuple[str, str | None]:
    return config_class.presets or config_class.recipe, config_class._script


def _settings(config_class: type) -> list[Setting]:
    return sorted(settings_of(config_class).values(), key=lambda own: own.name != "env")


def _lent_settings(config_class: Any, run: str | None) -> dict[str, Any]:
    """Weights mean something only with their run's scaling, and a clone's only with its whole network."""
    if not run:
        return {}
    folder = user_path(run)
    if not folder.is_dir():
        folder = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    stored = read_toml(folder / "config.toml") if (folder / "config.toml").is_file() else {}
    if not stored:
        return {}
    names = ["normalize", "normalize_eps", "normalize_rewards", "scale_near_bounds", "hidden", "layer_norm"]
    if lends_network(stored):  # code is imported only if the user names it again
        names = [name for name, x in settings_of(NetworkSettings).items() if not (x.code or "reward" in name)]
    stored = upgraded(config_class, stored)
    lent = {name: stored[name] for name in names if name in stored and name in settings_of(config_class)}
    if "layer_norm" in lent and not (lent["layer_norm"] or config_class.layer_norm):
        del lent["layer_norm"]  # a preset may want it for its critics
    return lent


def _read_settings(config_class: type, path: str | Path) -> dict[str, Any]:
    values = read_toml(path)
    try:
        values = check_all(config_class, values)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    return settings_of_run(config_class, values) if is_from_a_run(values) else values


def settings_of_run(config_class: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run cannot store a Python object. Where that was a setting's default, the default is used again."""
    values = upgraded(config_class, stored)
    for name, declared in settings_of(config_class).items():
        if is_placeholder(values.get(name)) and values[name] == simplified(declared.default):
            values[name] = declared.default
    return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseConfig(RecordSettings, MachineSettings, TrainingSettings, EnvSettings, metaclass=_Resolving):
    """What a `Run` reads. An instance is checked, and already holds its preset's values."""

    recipe: ClassVar[str] = "custom"
    """Stored with each run, which only a recipe of the same name may resume."""
    presets: ClassVar[str | None] = None
    """A built-in recipe's name, to have its presets as well as those in the TOML file beside yours."""
    without: ClassVar[Mapping[str, str]] = {}
    """The shared flags that make no sense in this recipe, each with the reason that its user is given."""
    _script: ClassVar[str | None]
    _source: ClassVar[bytes]

    @classmethod
    def _preset_for_kind(cls, given: Mapping[str, Any]) -> str:
        """What `auto` picks where no preset names the env."""
        return "none"

    @classmethod
    def from_file(cls, path: str | Path, **given: Any) -> Self:
        """The config in a TOML file, with `given` laid over it."""
        return cls(**layered(_read_settings(cls, path), check_all(cls, given)))


def stored_settings(config: BaseConfig) -> dict[str, Any]:
    """What `config.toml` and checkpoints hold. It names no preset, so retuning one cannot change it."""
    kept = (name for name, declared in settings_of(type(config)).items() if declared.role != "command")
    return {name: _stored(getattr(config, name)) for name in kept} | {"preset": "none"}


def _stored(value: Any) -> Any:
    """A setting's own type makes a tuple or a path of it again."""
    if isinstance(value, tuple | list):
        return [_stored(item) for item in value]
    return to_stored(str(value) if isinstance(value, Path) else value)


def tuned_preset(config: BaseConfig) -> str:
    """The name of its preset, or `none` if that gives no more than an env and a budget."""
    name, values = pick_preset(*_preset_sources(type(config)), config.preset, config.env)
    declared, untuned = settings_of(type(config)), {"frames", *settings_of(RecordSettings), "env"}
    tuned = [own for own in check_all(type(config), values) if declared[own].role == "learning"]
    return name if set(tuned) - untuned else "none"


def asked_ranks(config: BaseConfig) -> int | None:
    """A recipe takes several learners by having a setting `ranks`, where None means one for each GPU."""
    return getattr(config, "ranks", 1)


def without_effect(config: BaseConfig, run: Any, stored: Mapping[str, Any] | None) -> Iterator[str]:
    """A sentence for each setting that the user changed in vain. `stored` are those of a resumed run."""
    if stored:
        beneath = upgraded(type(config), from_stored(dict(stored)))
    else:
        _, preset = pick_preset(*_preset_sources(type(config)), config.preset, config.env)
        beneath = from_stored(preset) | _lent_settings(type(config), config.init_from)
    for name, declared in settings_of(type(config)).items():
        usual = beneath.get(name, within_budget(declared.default, config.frames))
        is_given = simplified(getattr(config, name)) != simplified(usual)
        if is_given and declared.ignored and (reason := declared.ignored(config, run)):
            yield f"{flag(name)} has no effect, because {reason}."
    for name, value in loose_entries(config._script).items():
        if name in settings_of(type(config)) and not stored and simplified(getattr(config, name)) != value:
            file = Path(config._script or "").with_suffix(".toml")
            yield f"{name} in {file} has no effect. Put it under a preset's [name], or use --config."


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NamesCode(NetworkSettings, RecordSettings, EnvSettings):
    """The groups that have settings which may name code."""


def require_trust(
    stored: Mapping[str, Any], given: Mapping[str, Any], trust_code: bool, config_class: type = _NamesCode
) -> None:
    """Refuse to import code that only a stored run names."""
    for name in (name for name, declared in settings_of(config_class).items() if declared.code):
        value = stored.get(name)
        code = [
            entry
            for entry in (value if isinstance(value, list | tuple) else [value])
            if ":" in str(entry) and not callable(entry) and not _is_game(name, str(entry))
        ]
        if code and name not in given and not trust_code:
            raise InputError(
                f"This run's {name}, {code[0]!r}, is code that would be imported. "
                f"Name it again with {flag(name)}, or pass --trust-code."
            )


def _is_game(name: str, value: str) -> bool:
    return name in ("env", "eval_env") and value.startswith(OPEN_SPIEL)
