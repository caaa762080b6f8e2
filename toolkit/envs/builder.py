"""Making copies of an env: adapted to Gymnasium's API, wrapped, and with any changes from `set_env`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from toolkit.envs import attributes
from toolkit.envs.adapters.conforming import Conforming, ConformingVector, takes
from toolkit.envs.adapters.from_aec import FromAEC, is_turn_based
from toolkit.envs.adapters.from_open_spiel import FromOpenSpiel, is_open_spiel
from toolkit.envs.adapters.from_pettingzoo import FromPettingZoo, has_agents
from toolkit.envs.adapters.from_sb3 import is_vec_env
from toolkit.envs.adapters.from_simulator import is_simulator
from toolkit.envs.adapters.from_torchrl import FromTorchRL
from toolkit.envs.adapters.plain import PlainEnv
from toolkit.envs.adapters.single import SingleEnv
from toolkit.envs.facts import torchrl_env
from toolkit.envs.generators import OwnGenerators
from toolkit.envs.makers import Called, Registered
from toolkit.envs.scores import Scored, Tally, with_own_score
from toolkit.envs.transforms import TransformState
from toolkit.envs.wrappers import Wrapper
from toolkit.errors import InputError
from toolkit.parallel.forkserver import unguarded_script_hidden
from toolkit.parallel.isolation import close_all, return_to_start_folder
from toolkit.spaces.game import GameSpaces
from toolkit.spaces.joint import TeamSpaces


@dataclass(kw_only=True, eq=False, repr=False)
class EnvBuilder:
    name: str
    maker: Registered | Called
    vectorized: bool
    own_step_limit: int | None  # from the settings, in place of the registered one
    is_stock: bool  # known to keep to Gymnasium's API, and to draw only from its own generator
    wrappers: Sequence[Wrapper]
    has_named_wrappers: bool
    reset_kwargs: dict[str, Any]
    actions: int | None
    ignore_keys: Sequence[str]
    reads_state: bool
    takes_turns: bool  # whether to play in turns even what could be played all at once
    evaluates: bool = False
    step_limit: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)  # attributes that every new training env is given
    # These four are learnt from the first copy.
    game: GameSpaces | None = None
    team: TeamSpaces | None = None
    transforms: TransformState | None = None
    takes_tensors: bool = True

    def make(self, seed: int | None = None) -> gymnasium.Env:
        """With a `seed`, the env has global generators of its own, unless it is known to use none."""
        return_to_start_folder()
        return self._make() if seed is None or self.is_stock else OwnGenerators(self._make, seed)

    def make_native_vector(self, size: int, seed: int | None = None) -> ConformingVector:
        return_to_start_folder()
        limit = {"max_episode_steps": self.own_step_limit} if self.own_step_limit else {}

        def make() -> VectorEnv:
            with unguarded_script_hidden():
                return with_own_score(self.with_changes(self.maker.vector(size, limit)))

        seed = None if self.is_stock else seed
        return ConformingVector(make, seed, self.maker.clips_rewards, self.takes_tensors)

    def make_torchrl(self, size: int) -> list[EnvBase]:
        """`size` of the user's own TorchRL envs, or one batched env with that many rows."""
        if self.vectorized:
            return [self.with_changes(self.maker.batched(size))]  # type: ignore[union-attr]
        return [self.with_changes(self.maker.single(True, lambda env: env)) for _ in range(size)]

    def _make(self) -> gymnasium.Env:
        if self.vectorized and not self.maker.has_twin_forms:
            env: gymnasium.Env = SingleEnv(self.make_native_vector(1))
        else:
            env = self.maker.single(not self.own_step_limit, self._adapted)
        try:
            return self.with_changes(self._wrapped(env))
        except BaseException:
            close_all([env.close])
            raise

    def with_changes(self, env: Any) -> Any:
        attributes.set_attributes(env, {} if self.evaluates else self.changes)
        return env

    def _wrapped(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.transforms and self.transforms.is_shared:
            self.transforms.attach(torchrl_env(env.unwrapped))
        if self.evaluates and (prepare := getattr(env.unwrapped, "use_for_evaluation", None)):
            prepare(self.step_limit)
        if (self.reset_kwargs or self.actions) and not isinstance(env.unwrapped, PlainEnv):
            raise InputError(f"{self.name} is a Gymnasium env, so leave out --reset-kwargs and --actions.")
        env = with_own_score(env)
        if self.has_named_wrappers:
            env = tally = Tally(env)
        for wrap in self.wrappers:
            env = wrap(env)
        env = Scored(env, tally) if self.has_named_wrappers else env
        # Outside the wrappers, so that the limit counts the agent's steps even if they skip frames.
        return gymnasium.wrappers.TimeLimit(env, self.own_step_limit) if self.own_step_limit else env

    def _adapted(self, env: Any) -> gymnasium.Env:
        if isinstance(env, EnvBase):
            return FromTorchRL(env)
        if isinstance(env, VectorEnv) or is_vec_env(env) or is_simulator(env):
            raise InputError(f"{self.name} returned a vector env, so it must take an argument num_envs.")
        if self.wrappers and (has_agents(env) or is_open_spiel(env)):
            raise InputError(
                f"{self.name} has several agents, so --wrappers and --frame-stack do not fit it. "
                "Wrap it in a function of your own, as with SuperSuit, or use --core gru for a memory."
            )
        if is_open_spiel(env):
            return FromOpenSpiel(env, self.game, trains=not self.evaluates)
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise InputError(f"{self.name} returned a {type(env).__name__}, not one env with reset and step.")
        if has_agents(env):
            if is_turn_based(env) and (self.takes_turns or not env.metadata.get("is_parallelizable")):
                return FromAEC(env, self.game, self.ignore_keys, trains=not self.evaluates)
            return FromPettingZoo(
                env, self.team, self.ignore_keys, self.reads_state, trains=not self.evaluates
            )
        if isinstance(env, gymnasium.Env) and takes(env.reset, "seed"):
            return Conforming(env)
        action_space = gymnasium.spaces.Discrete(self.actions) if self.actions else None
        return PlainEnv(env, action_space=action_space, reset_kwargs=self.reset_kwargs)
