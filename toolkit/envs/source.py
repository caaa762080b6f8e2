"""From any form of `--env` to Gymnasium envs, in any process."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from toolkit.config.files import is_placeholder
from toolkit.envs.from_torchrl import FromTorchRL, VectorFromTorchRL
from toolkit.envs.masks import mask_reader
from toolkit.envs.plain import PlainEnv
from toolkit.envs.pool import PoolVector
from toolkit.envs.single import SingleEnv
from toolkit.envs.wrappers import Wrapper, resolve_wrappers
from toolkit.errors import InputError, missing_extra, suggest
from toolkit.spaces import Spaces
from toolkit.user_code import callables_in, import_callable, import_module

_EXTRAS = ("box2d", "mujoco")
_OPTIONS = (
    "reset_kwargs",
    "actions",
    "ignore_keys",
    "wrappers",
    "frame_stack",
    "atari",
    "vectorized",
    "env_backend",
)


class EnvSource:
    """Makes envs from a Gymnasium id, `module:Id`, `module:callable`, `file.py:callable` or a callable.

    Building one makes a trial env, so a wrong name or argument is refused before any worker starts. The
    keywords are the flags of the same names.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        kwargs: Mapping[str, Any] | None = None,
        max_episode_steps: int | None = None,
        *,
        reset_kwargs: Mapping[str, Any] | None = None,
        actions: int | None = None,
        ignore_keys: Sequence[str] = (),
        wrappers: Sequence[str | Wrapper] = (),
        frame_stack: int = 1,
        atari: bool = False,
        vectorized: bool = False,
        env_backend: str = "gymnasium",
    ) -> None:
        self.name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        self._kwargs, self._max_episode_steps = dict(kwargs or {}), max_episode_steps
        self._reset_kwargs, self._actions = dict(reset_kwargs or {}), actions
        self._evaluates = self.is_pooled = False
        named = [("env", env), *self._kwargs.items(), *self._reset_kwargs.items()]
        for name, value in [*named, *(("wrapper", wrapper) for wrapper in wrappers)]:
            if is_placeholder(value):
                raise InputError(
                    f"This run's {name} was a Python object, which is never stored. Give it again."
                )
        self._maker = _resolve(env) if isinstance(env, str) else env
        self._wrappers = resolve_wrappers(wrappers, frame_stack, atari)
        if atari and isinstance(self._maker, EnvSpec) and "frameskip" in self._maker.kwargs:
            self._kwargs.setdefault("frameskip", 1)  # the preprocessing does the skipping
        self.vectorized = vectorized or _takes(self._maker, "num_envs")
        if self.vectorized:
            self._check_vectorized()
        with self._make_trial() as trial:
            self.spaces = Spaces(trial.observation_space, trial.action_space, ignore_keys)
            observation, info = trial.reset(seed=0)
            self.spaces.check_observation(observation)
            if read_mask := mask_reader(trial, self.spaces, info):
                self.spaces = Spaces(trial.observation_space, trial.action_space, ignore_keys, masked=True)
                if self.spaces.masked:
                    self.spaces.mask_row(read_mask(observation, info))
            spec = self._maker if isinstance(self._maker, EnvSpec) else trial.spec
        self.step_limit = max_episode_steps or (spec.max_episode_steps if spec else None)
        self.reward_threshold = spec.reward_threshold if spec else None
        self.is_pooled = env_backend == "envpool"
        if self.is_pooled:
            self._check_pooled()
        self.steps_as_one = self.vectorized or self.is_pooled

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "EnvSource":
        """The env that a config's values describe."""
        navigation = {name: settings[name] for name in ("scenes", "targets") if settings[name]}
        options = {name: settings[name] for name in _OPTIONS if name in settings}
        return cls(
            settings["env"], settings["env_kwargs"] | navigation, settings["max_episode_steps"], **options
        )

    def for_evaluation(self, max_episode_steps: int | None = None) -> "EnvSource":
        """A source whose envs are told, if they have `use_for_evaluation`, that they are evaluating."""
        source = copy.copy(self)
        source._evaluates = True
        if max_episode_steps:
            source.step_limit = source._max_episode_steps = max_episode_steps
        return source

    def for_rendering(self) -> "EnvSource":
        """A source whose envs draw RGB arrays, if they can be asked to."""
        source = copy.copy(self)
        maker: Any = self._maker.entry_point if isinstance(self._maker, EnvSpec) else self._maker
        maker = load_env_creator(maker) if isinstance(maker, str) else maker
        modes = getattr(getattr(maker, "__wrapped__", maker), "metadata", None)
        offers = isinstance(modes, dict) and "rgb_array" in modes.get("render_modes", ())
        if _takes(maker, "render_mode") or (offers and _takes(maker, "kwargs")):
            source._kwargs = self._kwargs | {"render_mode": "rgb_array"}
        return source

    def make(self) -> gymnasium.Env:
        env = self._make_bare()
        if self._evaluates and (prepare := getattr(env.unwrapped, "use_for_evaluation", None)):
            prepare(self.step_limit)
        if (self._reset_kwargs or self._actions) and not isinstance(env.unwrapped, PlainEnv):
            raise InputError(f"{self.name} is a Gymnasium env, so leave out --reset-kwargs and --actions.")
        for wrap in self._wrappers:
            env = wrap(env)
        # Outside the wrappers, so that the limit counts the agent's steps even if they skip frames.
        return gymnasium.wrappers.TimeLimit(env, self._max_episode_steps) if self._max_episode_steps else env

    def make_vector(self, size: int) -> VectorEnv:
        """One native vector env. Only for a source that `steps_as_one`."""
        limit: dict[str, Any] = (
            {"max_episode_steps": self._max_episode_steps} if self._max_episode_steps else {}
        )
        if self.is_pooled:
            return PoolVector(self.name, size, self._kwargs | limit)
        if not isinstance(self._maker, EnvSpec):
            place = {"device": "cpu"} if _takes(self._maker, "device", required=True) else {}
            made = self._maker(**place | self._kwargs | {"num_envs": size})
            return VectorFromTorchRL(made, size) if isinstance(made, EnvBase) else made
        return gymnasium.make_vec(self._maker, size, "vector_entry_point", **self._kwargs | limit)

    def make_on_device(self, size: int, device: Any) -> EnvBase:
        """One batched TorchRL env that lives on `device`."""
        made = None
        if self.vectorized and callable(self._maker) and _takes(self._maker, "device"):
            made = self._maker(**self._kwargs | {"num_envs": size, "device": device})
        elif not self._wrappers:
            with self.make() as env:
                if make := getattr(env.unwrapped, "on_device", None):
                    made = make(size, device, self.step_limit)
        if not isinstance(made, EnvBase):
            raise InputError(
                "--collector device needs the navigation task, or a callable that takes num_envs and "
                "device and returns a batched TorchRL env, with no wrappers. "
                f"Choose another collector for {self.name}."
            )
        return made

    def register_here(self) -> None:
        """Let this process find the env by name, if only the process that made this source could."""
        if isinstance(self._maker, EnvSpec):
            gymnasium.registry.setdefault(self._maker.id, self._maker)

    def _make_bare(self) -> gymnasium.Env:
        if self.vectorized:
            return SingleEnv(self.make_vector(1))
        if isinstance(self._maker, EnvSpec):
            own_limit = -1 if self._max_episode_steps else None  # -1 leaves the registered limit out
            return gymnasium.make(self._maker, own_limit, disable_env_checker=True, **self._kwargs)
        env = self._maker(**self._kwargs)
        if isinstance(env, gymnasium.Env):
            return env
        if isinstance(env, EnvBase):
            return FromTorchRL(env)
        if isinstance(env, VectorEnv):
            raise InputError(f"{self.name} returned a vector env, so it must take an argument num_envs.")
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise InputError(f"{self.name} returned a {type(env).__name__}, not one env with reset and step.")
        action_space = gymnasium.spaces.Discrete(self._actions) if self._actions else None
        return PlainEnv(env, action_space=action_space, reset_kwargs=self._reset_kwargs)

    def _check_vectorized(self) -> None:
        is_registered = isinstance(self._maker, EnvSpec)
        if is_registered and not getattr(self._maker, "vector_entry_point", None):
            raise InputError(f"{self.name} has no native vector form. Leave out --vectorized.")
        if self._wrappers or (self._max_episode_steps and not is_registered):
            raise InputError(
                "Wrappers and time limits act on single envs. Put them in the vector env itself."
            )

    def _check_pooled(self) -> None:
        if self._wrappers or self.vectorized or self.spaces.masked or self.spaces.leaves[0].path:
            raise InputError(
                "--env-backend envpool takes a plain Gymnasium id with one array as its observation. "
                "Leave out wrappers, masks, --atari, --frame-stack and --vectorized."
            )
        pool = self.make_vector(1)
        if not Spaces(pool.single_observation_space, pool.single_action_space).fits(self.spaces):
            raise InputError(
                f"EnvPool's {self.name} has other spaces than Gymnasium's. Leave out --env-backend."
            )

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


def _takes(maker: Any, argument: str, required: bool = False) -> bool:
    maker = getattr(maker, "__wrapped__", maker)
    try:
        # The metaclass of TorchRL's envs hides a class's own signature.
        function = maker.__init__ if inspect.isclass(maker) else maker
        found = inspect.signature(function).parameters.get(argument) if callable(function) else None
        return found is not None and not (required and found.default is not found.empty)
    except ValueError:  # some built-in callables have no signature
        return False


def _resolve(name: str) -> EnvSpec | Callable[..., Any]:
    """A registered env resolves to its spec, which carries the registration to other processes."""
    where, _, attribute = name.rpartition(":")
    module = import_module(where, "--env") if where else None
    if module and callable(getattr(module, attribute, None)):
        return import_callable(name, "--env")
    if attribute.startswith("ALE/") or "NoFrameskip-" in attribute:
        try:
            import ale_py  # noqa: F401  (it registers the games)
        except ImportError:
            raise missing_extra(name, "atari") from None
    if attribute in gymnasium.registry:
        return gymnasium.spec(attribute)
    if module:
        hint = suggest(attribute, [*callables_in(module), *gymnasium.registry])
        raise InputError(f"{where} neither defines nor registers {attribute!r}.{hint}")
    hint = suggest(name, gymnasium.registry)
    raise InputError(f"There is no env {name!r}.{hint} If a package registers it, write module:Id.")
