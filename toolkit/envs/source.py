"""From any form of `--env` to Gymnasium envs, in any process."""

import copy
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from toolkit.config.files import is_placeholder
from toolkit.envs.plain import PlainEnv
from toolkit.errors import InputError, missing_extra, suggest
from toolkit.spaces import Spaces

_EXTRAS = ("box2d", "mujoco")


class EnvSource:
    """Makes envs from a Gymnasium id, `module:Id`, `module:callable`, `file.py:callable` or a callable.

    Building one makes a trial env, so a wrong name or argument is refused before any worker starts.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        kwargs: Mapping[str, Any] | None = None,
        max_episode_steps: int | None = None,
        *,
        reset_kwargs: Mapping[str, Any] | None = None,
        actions: int | None = None,
    ) -> None:
        self.name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        self._kwargs = dict(kwargs or {})
        self._max_episode_steps = max_episode_steps
        self._reset_kwargs, self._actions = dict(reset_kwargs or {}), actions
        self._evaluates = False
        for name, value in {"env": env, **self._kwargs, **self._reset_kwargs}.items():
            if is_placeholder(value):
                raise InputError(
                    f"This run's {name} was a Python object, which is never stored. "
                    "Give it again, with --env and --env-kwargs or from Python."
                )
        self._maker = _resolve(env) if isinstance(env, str) else env
        with self._make_trial() as trial:
            self.spaces = Spaces(trial.observation_space, trial.action_space)
            spec = trial.spec
        self.step_limit = max_episode_steps or (spec.max_episode_steps if spec else None)
        self.reward_threshold = spec.reward_threshold if spec else None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "EnvSource":
        """The env that a config's values describe."""
        navigation = {name: settings[name] for name in ("scenes", "targets") if settings[name]}
        plain = {name: settings[name] for name in ("reset_kwargs", "actions")}
        return cls(
            settings["env"], settings["env_kwargs"] | navigation, settings["max_episode_steps"], **plain
        )

    def for_evaluation(self, max_episode_steps: int | None = None) -> "EnvSource":
        """A source whose envs are told, if they have `use_for_evaluation`, that they are evaluating."""
        source = copy.copy(self)
        source._evaluates = True
        if max_episode_steps:
            source.step_limit = source._max_episode_steps = max_episode_steps
        return source

    def make(self) -> gymnasium.Env:
        env = self._make()
        if self._evaluates and (prepare := getattr(env.unwrapped, "use_for_evaluation", None)):
            prepare(self.step_limit)
        if (self._reset_kwargs or self._actions) and not isinstance(env.unwrapped, PlainEnv):
            raise InputError(f"{self.name} is a Gymnasium env, so leave out --reset-kwargs and --actions.")
        return env

    def _make(self) -> gymnasium.Env:
        if isinstance(self._maker, EnvSpec):
            limit = self._max_episode_steps
            return gymnasium.make(self._maker, limit, disable_env_checker=True, **self._kwargs)
        env = self._maker(**self._kwargs)
        if not isinstance(env, gymnasium.Env):
            if isinstance(env, gymnasium.vector.VectorEnv) or not (
                hasattr(env, "reset") and hasattr(env, "step")
            ):
                raise InputError(
                    f"{self.name} returned a {type(env).__name__}, not one env with reset and step."
                )
            action_space = gymnasium.spaces.Discrete(self._actions) if self._actions else None
            env = PlainEnv(env, action_space=action_space, reset_kwargs=self._reset_kwargs)
        return gymnasium.wrappers.TimeLimit(env, self._max_episode_steps) if self._max_episode_steps else env

    def register_here(self) -> None:
        """Let this process find the env by name, if only the process that made this source could."""
        if isinstance(self._maker, EnvSpec):
            gymnasium.registry.setdefault(self._maker.id, self._maker)

    def _make_trial(self) -> gymnasium.Env:
        try:
            return self.make()
        except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            entry_point = str(getattr(self._maker, "entry_point", ""))
            for extra in _EXTRAS:
                if f"envs.{extra}" in entry_point:
                    raise missing_extra(self.name, extra) from None
            raise InputError(f"{self.name} needs a package that is not installed: {error}") from None
        except TypeError as error:
            if "argument" not in str(error):
                raise
            cause = str(error).split(" was raised from the environment creator")[0]
            raise InputError(f"Cannot make {self.name}: {cause}. Check --env-kwargs.") from None


def _resolve(name: str) -> EnvSpec | Callable[..., Any]:
    """A registered env resolves to its spec, which carries the registration to other processes."""
    where, _, attribute = name.rpartition(":")
    module = _import(where) if where else None
    found = getattr(module, attribute, None)
    if module and callable(found):
        # No other process can import a file's module by name, so each one loads the file.
        return (
            functools.partial(_call_in_file, os.path.abspath(where), attribute) if _is_file(where) else found
        )
    if attribute in gymnasium.registry:
        return gymnasium.spec(attribute)
    if module:
        known = [name for name, _ in inspect.getmembers(module, callable)] + list(gymnasium.registry)
        raise InputError(f"{where} neither defines nor registers {attribute!r}.{suggest(attribute, known)}")
    hint = suggest(name, gymnasium.registry) or " If a package registers it, write module:Id."
    raise InputError(f"There is no env {name!r}.{hint}")


def _is_file(where: str) -> bool:
    return where.endswith(".py")


def _import(where: str) -> ModuleType:
    if _is_file(where) and not os.path.isfile(where):
        raise InputError(f"There is no file {where}. Check the path in --env.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` looks there, but an installed command does not
    try:
        return _load_file(os.path.abspath(where)) if _is_file(where) else importlib.import_module(where)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {where}: {error}. Install it, or check --env.") from None


@functools.cache
def _load_file(path: str) -> ModuleType:
    name = f"{Path(path).stem}_{hashlib.sha256(path.encode()).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(path))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # for the classes that it registers with Gymnasium
    return module


def _call_in_file(path: str, attribute: str, /, **kwargs: Any) -> Any:
    return getattr(_load_file(path), attribute)(**kwargs)
