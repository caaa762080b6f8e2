"""The bases of recipes' configs, and the order in which the sources of settings win."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from toolkit.config.fields import Setting, check_all, flag, setting, settings_of
from toolkit.config.files import (
    exactly,
    from_stored,
    layered,
    pick_preset,
    presets_of,
    read_toml,
    to_stored,
    user_path,
)
from toolkit.config.groups import (
    CollectorSettings,
    EnvSettings,
    MachineSettings,
    NavigationSettings,
    NetworkSettings,
    OptimizerSettings,
    RecordSettings,
    TrainingSettings,
)
from toolkit.errors import InputError

_IN_EVERY_RUN = {"reset_kwargs", "ignore_keys", "eval_max_episode_steps", "log_std_scale", "env_timeout"}


# Makes `Config(...)` lay its keywords over the preset, as flags are laid over it. A class's signature and
# docstring list its settings, for `help` and for completion.
class _Resolving(type):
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
            given["preset"], preset = pick_preset(cls.presets or cls.recipe, name, env)  # type: ignore[attr-defined]
            beneath = check_all(cls, preset | _cloned_network(cls, given.get("init_from")))
        return super().__call__(**layered(beneath, given))


def _settings(config_class: type) -> list[Setting]:
    return sorted(settings_of(config_class).values(), key=lambda own: own.name != "env")


def _cloned_network(config_class: type, run: str | None) -> dict[str, Any]:
    """A run that starts from a `bc` run has its network, or the clone's weights would mean something else."""
    path = user_path(run or "")
    folder = (
        path if path.is_dir() else path.parent.parent if path.parent.name == "checkpoints" else path.parent
    )
    stored = read_toml(folder / "config.toml") if run and (folder / "config.toml").is_file() else {}
    if not {"data", "validation"} <= stored.keys():
        return {}
    shared = settings_of(NetworkSettings).keys() & settings_of(config_class).keys() & stored.keys()
    # Code is imported only if the user names it again.
    return {n: stored[n] for n in shared if "reward" not in n and not settings_of(NetworkSettings)[n].code}


def _read_settings(config_class: type, path: str | Path) -> dict[str, Any]:
    values = read_toml(path)
    try:
        values = check_all(config_class, values)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    is_a_runs = values.get("preset") == "none" and values.keys() >= _IN_EVERY_RUN
    return with_older_defaults(config_class, values) if is_a_runs else values


def with_older_defaults(config_class: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run that was stored before a setting existed goes on as it was."""
    older = {name: own.before for name, own in settings_of(config_class).items() if own.before is not None}
    return older | dict(stored)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseConfig(RecordSettings, MachineSettings, TrainingSettings, EnvSettings, metaclass=_Resolving):
    """What a `Run` reads. An instance is checked, and already holds its preset's values."""

    recipe: ClassVar[str] = "custom"
    """Stored with each run, which only a recipe of the same name may resume."""
    presets: ClassVar[str | None] = None
    """Another recipe's name, to use its presets."""

    @classmethod
    def from_file(cls, path: str | Path, **given: Any) -> Self:
        """The config in a TOML file, with `given` laid over it."""
        return cls(**layered(_read_settings(cls, path), check_all(cls, given)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig(NavigationSettings, OptimizerSettings, NetworkSettings, BaseConfig):
    """Base of the `Config` of a recipe that trains the built-in `ActorCritic` with a `Learner`."""

    entropy: float = setting(0.0, "Weight of the entropy bonus.", least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentConfig(BaseConfig, CollectorSettings):
    """Base of the `Config` of a recipe with its own networks and update: env, collector and run alone."""


def stored_settings(config: BaseConfig) -> dict[str, Any]:
    """What `config.toml` and checkpoints hold. It names no preset, so retuning one cannot change it."""
    kept = (name for name, declared in settings_of(type(config)).items() if declared.role != "command")
    return {name: _stored(getattr(config, name)) for name in kept} | {"preset": "none"}


def _stored(value: Any) -> Any:
    """A setting's own type makes a tuple or a path of it again."""
    if isinstance(value, tuple | list):
        return [_stored(item) for item in value]
    return exactly(str(value) if isinstance(value, Path) else value)


def asked_ranks(config: BaseConfig) -> int | None:
    """A recipe takes several learners by having a setting `ranks`, where None means one for each GPU."""
    return getattr(config, "ranks", 1)


def without_effect(config: BaseConfig, run: Any, stored: Mapping[str, Any] | None) -> Iterator[str]:
    """A sentence for each setting that the user changed in vain. `stored` are those of a resumed run."""
    beneath = from_stored(dict(stored or presets_of(config.presets or config.recipe).get(config.preset, {})))
    beneath |= {} if stored else _cloned_network(type(config), config.init_from)
    for name, declared in settings_of(type(config)).items():
        is_given = to_stored(getattr(config, name)) != to_stored(beneath.get(name, declared.default))
        if is_given and declared.ignored and (reason := declared.ignored(config, run)):
            yield f"{flag(name)} has no effect, because {reason}."


def require_trust(
    stored: Mapping[str, Any], given: Mapping[str, Any], trust_code: bool, config_class: type = RunConfig
) -> None:
    """Refuse to import code that only a stored run names."""
    for name in (name for name, declared in settings_of(config_class).items() if declared.code):
        value = stored.get(name)
        code = [
            entry for entry in (value if isinstance(value, list | tuple) else [value]) if ":" in str(entry)
        ]
        if code and name not in given and not trust_code:
            raise InputError(
                f"This run's {name}, {code[0]!r}, is code that would be imported. "
                f"Name it again with {flag(name)}, or pass --trust-code."
            )
