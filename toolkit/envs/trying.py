"""What a first copy of an env shows of it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium

from toolkit.envs.from_pettingzoo import FromPettingZoo
from toolkit.envs.masks import mask_reader
from toolkit.envs.plain import PlainEnv
from toolkit.envs.returns import ConformingVector
from toolkit.envs.single import SingleEnv
from toolkit.spaces import Spaces


def tried_spaces(trial: gymnasium.Env, ignore_keys: Sequence[str], is_torchrl: bool) -> Spaces:
    """Its spaces, checked against a first observation, which also shows whether it gives masks."""
    if isinstance(team := trial.unwrapped, FromPettingZoo):
        team.spaces.check_observation(trial.reset(seed=0)[0])
        return team.spaces
    own_keys = is_torchrl and isinstance(trial.observation_space, gymnasium.spaces.Dict)
    spaces = Spaces(trial.observation_space, trial.action_space, ignore_keys, own_keys=own_keys)
    observation, info = trial.reset(seed=0)
    spaces.check_observation(observation)
    if read_mask := mask_reader(trial, spaces, info):
        spaces = Spaces(trial.observation_space, trial.action_space, ignore_keys, True, own_keys)
        if spaces.masked:
            spaces.mask_row(read_mask(observation, info))
    return spaces


def takes_tensors(trial: gymnasium.Env) -> bool:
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


def innermost(env: gymnasium.Env) -> Any:
    bare = env.unwrapped
    own = bare._env if isinstance(bare, PlainEnv | FromPettingZoo) else getattr(bare, "torchrl", bare)
    return getattr(own, "unwrapped", own)


def torchrl_env(env: Any) -> Any:
    return getattr(env.vector.unwrapped if isinstance(env, SingleEnv) else env, "torchrl", None)
