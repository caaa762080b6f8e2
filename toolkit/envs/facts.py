"""What a first copy of an env shows of it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium

from toolkit.envs.adapters.conforming import ConformingVector
from toolkit.envs.adapters.from_aec import FromAEC
from toolkit.envs.adapters.from_envpool import PoolVector
from toolkit.envs.adapters.from_pettingzoo import FromPettingZoo
from toolkit.envs.adapters.from_simulator import VectorFromSimulator
from toolkit.envs.adapters.from_torchrl_team import TeamFromTorchRL
from toolkit.envs.adapters.plain import PlainEnv
from toolkit.envs.adapters.single import SingleEnv
from toolkit.envs.adapters.turns import Turns
from toolkit.envs.masks import mask_reader
from toolkit.envs.scores import layers, normalizes_observations
from toolkit.envs.transforms import transforms_of
from toolkit.spaces import Spaces


@dataclass(frozen=True)
class EnvFacts:
    spaces: Spaces
    is_torchrl: bool
    has_transforms: bool
    takes_tensors: bool
    normalizes_observations: bool
    draws: bool
    is_simulator: bool  # a process may hold only one, as with Isaac Lab
    privileged_keys: tuple[str, ...]  # a simulator's groups that a real robot would not observe

    @classmethod
    def of(cls, trial: gymnasium.Env, ignore_keys: Sequence[str]) -> "EnvFacts":
        is_torchrl = torchrl_env(trial.unwrapped) is not None
        spaces, vector = _tried_spaces(trial, ignore_keys, is_torchrl), _bare_vector(trial)
        has_groups = isinstance(vector, VectorFromSimulator | PoolVector)
        groups = dict.fromkeys(str(leaf.path[0]) for leaf in spaces.leaves if has_groups and leaf.path)
        return cls(
            spaces=spaces,
            is_torchrl=is_torchrl,
            has_transforms=(isinstance(vector, TeamFromTorchRL) and vector.has_transforms)
            or bool(transforms_of(torchrl_env(trial.unwrapped))),
            takes_tensors=_takes_tensors(trial),
            normalizes_observations=normalizes_observations(getattr(trial.unwrapped, "vector", trial)),
            draws="rgb_array" in trial.metadata.get("render_modes", ()),
            is_simulator=isinstance(vector, VectorFromSimulator),
            privileged_keys=tuple(
                key for key in groups if key.startswith(("critic", "privileged", "teacher"))
            ),
        )


def _bare_vector(trial: gymnasium.Env) -> Any:
    return trial.unwrapped.vector.unwrapped if isinstance(trial.unwrapped, SingleEnv) else None


def _tried_spaces(trial: gymnasium.Env, ignore_keys: Sequence[str], is_torchrl: bool) -> Spaces:
    """Its spaces, checked against a first observation, which also shows whether it gives masks."""
    if isinstance(team := trial.unwrapped, FromPettingZoo | Turns):
        team.spaces.check_observation(trial.reset(seed=0)[0])
        return team.spaces
    if isinstance(batched := _bare_vector(trial), TeamFromTorchRL):
        return batched.team
    own_keys = is_torchrl and isinstance(trial.observation_space, gymnasium.spaces.Dict)
    spaces = Spaces(trial.observation_space, trial.action_space, ignore_keys, own_keys=own_keys)
    observation, info = trial.reset(seed=0)
    spaces.check_observation(observation)
    if read_mask := mask_reader(trial, spaces, info):
        spaces = Spaces(trial.observation_space, trial.action_space, ignore_keys, True, own_keys)
        if spaces.masked:
            spaces.mask_row(read_mask(observation, info))
    return spaces


def _takes_tensors(trial: gymnasium.Env) -> bool:
    """A vector env that returns tensors is given them, unless it fails with them and works with NumPy."""
    vector = trial.unwrapped.vector if isinstance(trial.unwrapped, SingleEnv) else None
    if not isinstance(vector, ConformingVector) or vector.device is None:
        return False
    for vector.takes_tensors in (True, False):
        with suppress(Exception):
            trial.reset(seed=0)
            trial.step(trial.action_space.sample())
            return vector.takes_tensors
    return True


def goal_rules(env: gymnasium.Env) -> dict[str, Callable[..., Any]]:
    """A goal env's methods. Where several layers have one, the outermost counts."""
    rules = {}
    for owner in [innermost(env), *reversed(list(layers(env)))]:
        for name in ("compute_reward", "compute_terminated"):
            if rule := getattr(owner, name, None):
                rules[name] = rule
    return rules


def innermost(env: gymnasium.Env) -> Any:
    bare = env.unwrapped
    own = (
        bare._env if isinstance(bare, PlainEnv | FromPettingZoo | FromAEC) else getattr(bare, "torchrl", bare)
    )
    return getattr(own, "unwrapped", own)


def torchrl_env(env: Any) -> Any:
    return getattr(env.vector.unwrapped if isinstance(env, SingleEnv) else env, "torchrl", None)
