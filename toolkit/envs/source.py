"""An env with its wrappers, limit and spaces, which any process can make."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from torch.utils._pytree import tree_leaves
from torchrl.envs import EnvBase

from toolkit.config.fields import settings_of
from toolkit.config.files import is_placeholder
from toolkit.config.groups import EnvSettings, NavigationSettings
from toolkit.envs import attributes
from toolkit.envs.atari import AtariVector
from toolkit.envs.from_pettingzoo import FromPettingZoo, has_agents
from toolkit.envs.from_sb3 import is_vec_env
from toolkit.envs.from_torchrl import FromTorchRL
from toolkit.envs.generators import OwnGenerators
from toolkit.envs.makers import find_maker
from toolkit.envs.on_device import TorchRLOnDevice, VectorOnDevice
from toolkit.envs.plain import PlainEnv
from toolkit.envs.pool import PoolVector
from toolkit.envs.returns import Conforming, ConformingVector, takes
from toolkit.envs.scores import NORMALIZED, Scored, Tally, layers, normalizes_observations, with_own_score
from toolkit.envs.single import SingleEnv
from toolkit.envs.transforms import TransformState, transforms_of
from toolkit.envs.trying import innermost, takes_tensors, torchrl_env, tried_spaces
from toolkit.envs.wrappers import Wrapper, resolve_wrappers
from toolkit.errors import InputError, missing_extra, suggest
from toolkit.parallel.forkserver import unguarded_script_hidden
from toolkit.parallel.isolation import close_all, env_code, go_home, process_kept
from toolkit.spaces import Spaces
from toolkit.spaces.team import TeamSpaces


class EnvSource:
    """Makes envs from a Gymnasium id, `module:Id`, `module:callable`, `file.py:callable` or a callable.

    Building one makes a trial env, so a wrong name or argument is refused before any worker starts. The
    keywords are the flags of the same names, and `reads_state` keeps a PettingZoo env's `state()`.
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
        info_sum: Sequence[str] = (),
        frame_size: int = 84,
        reads_state: bool = True,
    ) -> None:
        self.name = env_name(env)
        self.own_step_limit = max_episode_steps
        self._reset_kwargs, self._actions = dict(reset_kwargs or {}), actions
        self.evaluates = self.is_pooled = False  # the trial env is Gymnasium's
        self._team: TeamSpaces | None = None
        self._team_options = (ignore_keys, reads_state)
        self.info_sum, self.takes_tensors = tuple(info_sum), True
        self.changes: dict[str, Any] = {}
        """Attributes that every new training env is given."""
        kwargs = dict(kwargs or {})
        _require_stored([("env", env), *kwargs.items(), *self._reset_kwargs.items()], wrappers)
        settings_of(EnvSettings)["env_backend"].check(env_backend)
        self._maker = find_maker(env, kwargs)
        self._wrappers, spec = resolve_wrappers(wrappers, frame_stack, atari, frame_size), self._maker.spec
        if atari and spec and "frameskip" in spec.kwargs:
            self._maker.kwargs.setdefault("frameskip", 1)  # the preprocessing does the skipping
        # Like EnvPool, ALE's vector env then only trains. Evaluation and video play the wrapped env.
        self._atari_frames = (frame_size, frame_stack) if atari and vectorized and spec else None
        self.vectorized = (vectorized and not self._atari_frames) or self._maker.is_batched
        if self.vectorized and (self._wrappers or (max_episode_steps and not spec)):
            raise InputError(
                "Wrappers and time limits act on single envs. Put them in the vector env itself."
            )
        self.transforms: TransformState | None = None
        self._named_wrappers = bool(wrappers)
        self.is_stock = self._maker.is_stock and not any(callable(w) or ":" in w for w in wrappers)
        self.is_exclusive = False
        """Whether the env may be one that can be open only once, such as a robot."""
        with process_kept(), ExitStack() as held:
            trial = self._make_trial()
            held.callback(close_all, [trial.close])
            self._trial, self._first = trial, innermost(trial)
            self.goal_rules = {
                name: rule
                for owner in [self._first, *reversed(list(layers(trial)))]
                for name in ("compute_reward", "compute_terminated")
                if (rule := getattr(owner, name, None))
            }
            self.normalizes_observations = normalizes_observations(getattr(trial.unwrapped, "vector", trial))
            inner = torchrl_env(trial.unwrapped)
            self.is_torchrl = inner is not None
            self.spaces = tried_spaces(trial, ignore_keys, self.is_torchrl)
            self._team = self.spaces if isinstance(self.spaces, TeamSpaces) else None
            self._draws = "rgb_array" in trial.metadata.get("render_modes", ())
            spec = spec or trial.spec
            self.takes_tensors = takes_tensors(trial)
        if inner is not None and transforms_of(inner):
            with process_kept():
                self.transforms = TransformState(
                    lambda size: self.make_torchrl(size if self.vectorized else 1)[0]
                )
        self.step_limit = max_episode_steps or (spec.max_episode_steps if spec else None)
        self.reward_threshold = spec.reward_threshold if spec else None
        self.is_pooled = env_backend == "envpool" or self._atari_frames is not None
        self.pooled_by = "--env-backend envpool" if env_backend == "envpool" else "--vectorized"
        if self.is_pooled:
            self._check_pooled(env_backend == "envpool")
        self.steps_as_one = self.vectorized or self.is_pooled

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], *, only_plays: bool = False) -> "EnvSource":
        """The env that a config's values describe. If it `only_plays`, one copy at a time will do."""
        names = settings_of(NavigationSettings).keys()
        navigation = {name: settings[name] for name in names if settings.keys() >= names and settings[name]}
        options = {name: settings[name] for name in settings_of(EnvSettings) if name in settings}
        options["reads_state"] = settings.get("critic") != "local"
        is_single = settings.get("envs") == 1 and (settings.get("ranks") or 1) == 1
        with process_kept(), env_code("The env", settings.get("env_timeout", math.inf)):
            source = cls(kwargs=options.pop("env_kwargs") | navigation, **options)
            is_one_object = not is_single and source._maker.returns_again(source._first)
            if is_one_object and not only_plays:
                raise InputError(
                    f"{source.name} returns the same env each time, so every slot would step that one. "
                    "Have it make a new env at each call, or use --envs 1."
                )
        source.is_exclusive = (is_single or is_one_object) and not source.is_stock
        if settings.get("collector") == "torchrl":
            source.share_transforms()
        return source

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trial": None, "_first": None, "goal_rules": {}}  # the trial env stays here

    def for_evaluation(self, max_episode_steps: int | None = None) -> "EnvSource":
        """A source whose envs are told, if they have `use_for_evaluation`, that they are evaluating."""
        source = copy.copy(self)
        source.evaluates = True
        if max_episode_steps:
            source.step_limit = source.own_step_limit = max_episode_steps
        return source

    def require_attribute(self, name: str) -> None:
        if self.is_pooled:
            raise InputError(f"Envs that run in C++ have no attributes to set. Leave out {self.pooled_by}.")
        if not attributes.owners(self._trial, name):
            hint = suggest(name, attributes.names(self._trial))
            raise InputError(f"{self.name} has no attribute {name!r}.{hint} Give it one in its __init__.")

    def change_trial(self, changes: Mapping[str, Any]) -> None:
        """So that `goal_rules`, which are the trial env's, follow `set_env`."""
        attributes.set_attributes(self._trial, changes)

    def for_rendering(self) -> "EnvSource":
        """A source whose envs draw RGB arrays, if they can be asked to."""
        source = copy.copy(self)
        source._maker = self._maker.rendering(self.vectorized, self._draws and self._team is not None)
        return source

    def make(self, seed: int | None = None) -> gymnasium.Env:
        """With a `seed`, the env has global generators of its own, unless it is known to use none."""
        go_home()
        return self._make() if seed is None or self.is_stock else OwnGenerators(self._make, seed)

    def make_vector(self, size: int, seed: int | None = None) -> ConformingVector:
        """One native vector env. Only for a source that `steps_as_one`."""
        go_home()
        limit: dict[str, Any] = {"max_episode_steps": self.own_step_limit} if self.own_step_limit else {}

        def make() -> VectorEnv:
            if self.is_pooled and self._atari_frames and (spec := self._maker.spec):
                kwargs = spec.kwargs | self._maker.kwargs
                return AtariVector(size, kwargs, *self._atari_frames, self.own_step_limit)
            if self.is_pooled:
                return PoolVector(self.name, size, self._maker.kwargs | limit)
            with unguarded_script_hidden():
                return with_own_score(self._changed(self._maker.vector(size, limit)))

        clips = self._maker.clips_rewards and self.vectorized
        return ConformingVector(make, None if self.is_stock else seed, clips, self.takes_tensors)

    def make_torchrl(self, size: int) -> list[EnvBase]:
        """`size` of the user's own TorchRL envs, or one batched env with that many rows."""
        if self.vectorized:
            return [self._changed(self._maker.batched(size))]  # type: ignore[union-attr]
        return [self._changed(self._maker.single(True, lambda env: env)) for _ in range(size)]

    def share_transforms(self) -> None:
        """For `--collector torchrl`. From now on, `make` gives envs a frozen copy of the shared state."""
        if self.is_pooled:
            raise InputError(f"--collector torchrl cannot step this env. Leave out {self.pooled_by}.")
        if self.is_torchrl and self._wrappers:
            raise InputError(
                "--collector torchrl does not take Gymnasium's wrappers around a TorchRL env. Use "
                "transforms, or another collector."
            )
        if self.transforms:
            self.transforms.is_shared = True

    def lost_state(self) -> list[str]:
        """A sentence for each thing that a policy would need of the env, and that is not saved."""
        return [NORMALIZED] * self.normalizes_observations + (
            self.transforms.lost() if self.transforms else []
        )

    def transform_warnings(self, ranks: int) -> list[str]:
        return self.transforms.warnings(ranks) if self.transforms else []

    def make_on_device(self, size: int, device: Any, seed: int = 0) -> TorchRLOnDevice | VectorOnDevice:
        """One batched env that is stepped with tensors, and lives on `device` if it can be told to."""
        if self.takes_tensors and len(self.spaces.action_parts) == 1:
            vector = ConformingVector(lambda: self._maker.on_device(size, device), seed, False, True)
            return VectorOnDevice(self._changed(vector), self.spaces, size, device)
        made = self._maker.on_device(size, device) if self.vectorized and self.is_torchrl else None
        if made is None and not self._wrappers:
            with self.make() as env:
                if make := getattr(env.unwrapped, "on_device", None):
                    made = make(size, device, self.step_limit)
        if not isinstance(made, EnvBase):
            raise InputError(
                "--collector device needs the navigation task, or a callable that takes num_envs and returns "
                "a batched TorchRL env or a vector env of tensors, with one array as its action and no "
                f"wrappers. Choose another collector for {self.name}."
            )
        return TorchRLOnDevice(self._changed(made), self.spaces, size, device)

    def register_here(self) -> None:
        """Let this process find the env by name, if only the process that made this source could."""
        if spec := self._maker.spec:
            gymnasium.registry.setdefault(spec.id, spec)

    def _make(self) -> gymnasium.Env:
        if self.vectorized:
            env: gymnasium.Env = SingleEnv(self.make_vector(1))
        else:
            env = self._maker.single(not self.own_step_limit, self._adapted)
        try:
            return self._changed(self._wrapped(env))
        except BaseException:
            close_all([env.close])
            raise

    def _changed(self, env: Any) -> Any:
        attributes.set_attributes(env, {} if self.evaluates else self.changes)
        return env

    def _wrapped(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.transforms and self.transforms.is_shared:
            self.transforms.attach(torchrl_env(env.unwrapped))
        if self.evaluates and (prepare := getattr(env.unwrapped, "use_for_evaluation", None)):
            prepare(self.step_limit)
        if (self._reset_kwargs or self._actions) and not isinstance(env.unwrapped, PlainEnv):
            raise InputError(f"{self.name} is a Gymnasium env, so leave out --reset-kwargs and --actions.")
        env = with_own_score(env)
        if self._named_wrappers:
            env = tally = Tally(env)
        for wrap in self._wrappers:
            env = wrap(env)
        env = Scored(env, tally) if self._named_wrappers else env
        # Outside the wrappers, so that the limit counts the agent's steps even if they skip frames.
        return gymnasium.wrappers.TimeLimit(env, self.own_step_limit) if self.own_step_limit else env

    def _adapted(self, env: Any) -> gymnasium.Env:
        if isinstance(env, EnvBase):
            return FromTorchRL(env)
        if isinstance(env, VectorEnv) or is_vec_env(env):
            raise InputError(f"{self.name} returned a vector env, so it must take an argument num_envs.")
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise InputError(f"{self.name} returned a {type(env).__name__}, not one env with reset and step.")
        if has_agents(env):
            if self._wrappers:
                raise InputError(
                    f"{self.name} has several agents, so --wrappers and --frame-stack do not fit it. "
                    "Wrap it in a function of your own, as with SuperSuit, or use --core gru for a memory."
                )
            return FromPettingZoo(env, self._team, *self._team_options, trains=not self.evaluates)
        if isinstance(env, gymnasium.Env) and takes(env.reset, "seed"):
            return Conforming(env)
        action_space = gymnasium.spaces.Discrete(self._actions) if self._actions else None
        return PlainEnv(env, action_space=action_space, reset_kwargs=self._reset_kwargs)

    def _check_pooled(self, is_envpool: bool) -> None:
        if not is_envpool and self._named_wrappers:
            raise InputError("ALE's vector env takes no --wrappers. Leave out those, or --vectorized.")
        if is_envpool and (
            self._wrappers or self.vectorized or self.spaces.masked or self.spaces.leaves[0].path
        ):
            raise InputError(
                "--env-backend envpool takes a plain Gymnasium id with one array as its observation. "
                "Leave out wrappers, masks and --vectorized. For Atari, --vectorized takes its place."
            )
        pool = self.make_vector(1)
        if not Spaces(pool.single_observation_space, pool.single_action_space).fits(self.spaces):
            raise InputError(
                f"In C++, {self.name} has other spaces than Gymnasium's. Leave out {self.pooled_by}."
            )

    def _make_trial(self) -> gymnasium.Env:
        try:
            return self.make()
        except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            if self._maker.extra:
                raise missing_extra(self.name, self._maker.extra) from None
            raise InputError(f"{self.name} needs a package that is not installed: {error}") from None
        except TypeError as error:
            if "argument" not in str(error):
                raise
            cause = str(error).split(" was raised from the environment creator")[0]
            raise InputError(f"Cannot make {self.name}: {cause}. Check --env-kwargs.") from None


def env_name(env: str | Callable[..., Any]) -> str:
    return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def _require_stored(named: Sequence[tuple[str, Any]], wrappers: Sequence[Any]) -> None:
    for name, value in [*named, *(("wrapper", wrapper) for wrapper in wrappers)]:
        if any(map(is_placeholder, tree_leaves(value))):
            raise InputError(f"This run's {name} was a Python object, which is never stored. Give it again.")
