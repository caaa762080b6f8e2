"""The env of a run: tried once, and then made in any process."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from torch.utils._pytree import tree_leaves

from toolkit.config.fields import settings_of
from toolkit.config.groups import ATARI_FRAME_SIZE, EnvSettings, NavigationSettings
from toolkit.config.learning_groups import GameSettings
from toolkit.config.toml import is_placeholder
from toolkit.envs import attributes
from toolkit.envs.adapters.conforming import ConformingVector
from toolkit.envs.builder import EnvBuilder
from toolkit.envs.facts import EnvFacts, goal_rules, innermost
from toolkit.envs.makers import Called, Pooled, find_maker
from toolkit.envs.pools import AtariPool, EnvPool
from toolkit.envs.scores import NORMALIZED
from toolkit.envs.transforms import TransformState
from toolkit.envs.wrappers import Wrapper, resolve_wrappers
from toolkit.errors import InputError, missing_extra, suggest
from toolkit.parallel.isolation import close_all, env_code, process_kept, return_to_start_folder
from toolkit.spaces import Spaces
from toolkit.spaces.game import GameSpaces
from toolkit.spaces.joint import TeamSpaces

NO_ENV = "none"


class EnvSource(EnvBuilder):
    """Makes envs from a Gymnasium id, `module:Id`, `module:callable`, `file.py:callable` or a callable.

    Building one makes a trial env, so a wrong name or argument is refused before any worker starts. The
    keywords are the flags of the same names, and `reads_state` keeps a PettingZoo env's `state()`. With
    `takes_turns`, an AEC env is a game even if its agents could act at once. One that `only_plays` is for
    evaluation, and so needs no C++ form of a Gymnasium env.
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
        frame_size: int | None = None,
        reads_state: bool = True,
        takes_turns: bool = False,
        info_keys: Sequence[str] = (),
        only_plays: bool = False,
    ) -> None:
        kwargs, reset_kwargs = dict(kwargs or {}), dict(reset_kwargs or {})
        _require_stored([("env", env), *kwargs.items(), *reset_kwargs.items()], wrappers)
        settings_of(EnvSettings)["env_backend"].check(env_backend)
        maker = find_maker(env, kwargs, or_in_envpool=env_backend == "envpool", takes_turns=takes_turns)
        if isinstance(maker, Called):
            maker = dataclasses.replace(maker, ignore_keys=ignore_keys, reads_state=reads_state)
        self.pool: EnvPool | AtariPool | None = None
        if atari and maker.spec:
            if "frameskip" in maker.spec.kwargs:
                maker.kwargs.setdefault("frameskip", 1)  # the preprocessing does the skipping
            if vectorized:
                size = frame_size or ATARI_FRAME_SIZE
                self.pool, vectorized = AtariPool(maker.spec.kwargs | maker.kwargs, size, frame_stack), False
        if env_backend == "envpool" and not (only_plays or isinstance(maker, Pooled)):
            self.pool = EnvPool(env_name(env), maker.kwargs)
        has_own_wrappers = any(callable(wrapper) or ":" in wrapper for wrapper in wrappers)
        super().__init__(
            name=env_name(env),
            maker=maker,
            vectorized=vectorized or maker.is_batched,
            own_step_limit=max_episode_steps,
            is_stock=maker.is_stock and not has_own_wrappers,
            wrappers=resolve_wrappers(wrappers, frame_stack, atari, frame_size),
            has_named_wrappers=bool(wrappers),
            reset_kwargs=reset_kwargs,
            actions=actions,
            ignore_keys=ignore_keys,
            reads_state=reads_state,
            takes_turns=takes_turns,
        )
        if self.vectorized and (self.wrappers or (max_episode_steps and type(maker) is Called)):
            raise InputError(
                "Wrappers, --frame-size and time limits act on single envs. Put them in the vector env."
            )
        self.info_sum, self.info_keys = tuple(info_sum), tuple(info_keys)
        self.steps_as_one = self.vectorized or self.pool is not None
        self.is_exclusive = False
        """Whether the env may be one that can be open only once, such as a robot."""
        self._try_out()
        if self.pool:
            self._check_pool(self.pool)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], *, only_plays: bool = False) -> "EnvSource":
        """The env that a config's values describe. If it `only_plays`, one copy at a time will do."""
        if settings["env"] == NO_ENV:
            raise InputError(
                "This needs an env to play in. Name one with --env, or give `toolkit eval` --data."
            )
        names = settings_of(NavigationSettings).keys()
        navigation = {name: settings[name] for name in names if settings.keys() >= names and settings[name]}
        options = {name: settings[name] for name in settings_of(EnvSettings) if name in settings}
        options["reads_state"] = settings.get("critic") != "local"
        options["takes_turns"] = settings.keys() >= settings_of(GameSettings).keys()
        is_single = settings.get("envs") == 1 and (settings.get("ranks") or 1) == 1
        with process_kept(), env_code("The env", settings.get("env_timeout", math.inf)):
            source = cls(kwargs=options.pop("env_kwargs") | navigation, **options, only_plays=only_plays)
            is_one_object = not is_single and source.maker.returns_again(innermost(source.trial))
            if is_one_object and not only_plays:
                raise InputError(
                    f"{source.name} returns the same env each time, so every slot would step that one. "
                    "Have it make a new env at each call, or use --envs 1."
                )
        may_be_alone = is_single or is_one_object or source.facts.is_simulator
        source.is_exclusive = may_be_alone and not source.is_stock
        if settings.get("collector") == "torchrl":
            source.share_transforms()
        return source

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trial": None, "goal_rules": {}}  # the trial env stays here

    def for_evaluation(self, max_episode_steps: int | None = None) -> "EnvSource":
        """A source whose envs are told, if they have `use_for_evaluation`, that they are evaluating."""
        source = copy.copy(self)
        source.evaluates = True
        if max_episode_steps:
            source.step_limit = source.own_step_limit = max_episode_steps
        return source

    def require_attribute(self, name: str) -> None:
        if self.pool:
            raise InputError(f"Envs that run in C++ have no attributes to set. Leave out {self.pool.flag}.")
        if not attributes.owners(self.trial, name):
            hint = suggest(name, attributes.names(self.trial))
            raise InputError(f"{self.name} has no attribute {name!r}.{hint} Give it one in its __init__.")

    def change_trial(self, changes: Mapping[str, Any]) -> None:
        """So that `goal_rules`, which are the trial env's, follow `set_env`."""
        attributes.set_attributes(self.trial, changes)

    def for_rendering(self) -> "EnvSource":
        """A source whose envs draw RGB arrays, if they can be asked to."""
        if self.game and not self.facts.draws:  # its text is drawn instead
            return self
        source = copy.copy(self)
        source.maker = self.maker.rendering(
            self.vectorized, self.facts.draws and bool(self.team or self.game)
        )
        return source

    def make_vector(self, size: int, seed: int | None = None) -> ConformingVector:
        """The one env of a source that `steps_as_one`."""
        if (pool := self.pool) is None:
            return self.make_native_vector(size, seed)
        return_to_start_folder()
        seed = None if self.is_stock else seed
        return ConformingVector(lambda: pool.make(size, self.own_step_limit), seed, False, False)

    def share_transforms(self) -> None:
        """For `--collector torchrl`. From now on, `make` gives envs a frozen copy of the shared state."""
        if self.pool:
            raise InputError(f"--collector torchrl cannot step this env. Leave out {self.pool.flag}.")
        if self.team and self.vectorized:
            raise InputError("--collector torchrl takes no batched env with several agents. Choose another.")
        if self.facts.is_torchrl and self.wrappers:
            raise InputError(
                "--collector torchrl does not take Gymnasium's wrappers around a TorchRL env. Use "
                "transforms, or another collector."
            )
        if self.transforms:
            self.transforms.is_shared = True

    def lost_state(self) -> list[str]:
        """A sentence for each thing that a policy would need of the env, and that is not saved."""
        sentences = [NORMALIZED] if self.facts.normalizes_observations else []
        return sentences + (self.transforms.lost() if self.transforms else [])

    def transform_warnings(self, ranks: int) -> list[str]:
        return self.transforms.warnings(ranks) if self.transforms else []

    def register_here(self) -> None:
        """Let this process find the env by name, if only the process that made this source could."""
        if spec := self.maker.spec:
            gymnasium.registry.setdefault(spec.id, spec)

    def _try_out(self) -> None:
        with process_kept():
            trial = self._make_trial()
            try:
                self.facts = EnvFacts.of(trial, self.ignore_keys)
            finally:
                close_all([trial.close])
        self.trial, self.goal_rules = trial, goal_rules(trial)
        self.spaces, self.takes_tensors = self.facts.spaces, self.facts.takes_tensors
        self.team = self.spaces if isinstance(self.spaces, TeamSpaces) else None
        self.game = self.spaces if isinstance(self.spaces, GameSpaces) else None
        if self.facts.has_transforms:
            with process_kept():
                self.transforms = TransformState(
                    lambda size: self.make_torchrl(size if self.vectorized else 1)[0]
                )
            if self.team and self.transforms.lost():
                raise InputError(
                    "With several agents, the state of this env's transforms would not be saved. Take off "
                    "those that keep statistics, and use --normalize."
                )
        spec = self.maker.spec or trial.spec
        self.step_limit = self.own_step_limit or (spec.max_episode_steps if spec else None)
        self.reward_threshold = spec.reward_threshold if spec else None
        if self.info_keys and self.facts.is_torchrl:
            raise InputError(
                "A TorchRL env has no info. Put the number in its observation, where the batch keeps it."
            )

    def _check_pool(self, pool: EnvPool | AtariPool) -> None:
        if isinstance(pool, AtariPool) and self.has_named_wrappers:
            raise InputError("ALE's vector env takes no --wrappers. Leave out those, or --vectorized.")
        is_plain = not (self.wrappers or self.vectorized or self.spaces.masked or self.spaces.leaves[0].path)
        if isinstance(pool, EnvPool) and (self.info_keys or not is_plain):
            raise InputError(
                "--env-backend envpool takes a plain Gymnasium id with one array as its observation. Leave "
                "out wrappers, masks, --info-keys and --vectorized. For Atari, --vectorized takes its place."
            )
        vector = self.make_vector(1)
        if not Spaces(vector.single_observation_space, vector.single_action_space).fits(self.spaces):
            raise InputError(f"In C++, {self.name} has other spaces than Gymnasium's. Leave out {pool.flag}.")

    def _make_trial(self) -> gymnasium.Env:
        try:
            return self.make()
        except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            if self.maker.extra:
                raise missing_extra(self.name, self.maker.extra) from None
            raise InputError(f"{self.name} needs a package that is not installed: {error}") from None
        except TypeError as error:
            if "argument" not in str(error):
                raise
            cause = str(error).split(" was raised from the environment creator")[0]
            if cause.endswith(("argument 'scenes'", "argument 'targets'")):
                raise InputError(
                    f"{self.name} takes no --scenes or --targets. Add --preset rooms, or another --env."
                ) from None
            raise InputError(f"Cannot make {self.name}: {cause}. Check --env-kwargs.") from None


def env_name(env: str | Callable[..., Any]) -> str:
    return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def _require_stored(named: Sequence[tuple[str, Any]], wrappers: Sequence[Any]) -> None:
    for name, value in [*named, *(("wrapper", wrapper) for wrapper in wrappers)]:
        if any(map(is_placeholder, tree_leaves(value))):
            raise InputError(f"This run's {name} was a Python object, which is never stored. Give it again.")
