"""Making a run's agent. Torch is seeded alike on every rank, so they all start from the same weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch

from toolkit.config.base import BaseConfig
from toolkit.config.bases import QLearningConfig
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.models import ActorCritic, Players, Team, TensorDictAgent
from toolkit.models.architecture import Architecture
from toolkit.models.networks.front import Front
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces import Spaces
from toolkit.spaces.game import GameSpaces
from toolkit.spaces.joint import TeamSpaces


def make_model(config: BaseConfig, env: EnvSource) -> ActorCritic:
    _seed_weights(config)
    return ActorCritic(env.spaces, architecture_for(config, env))


def architecture_for(config: BaseConfig, env: EnvSource) -> Architecture:
    architecture, private = Architecture.from_config(config), env.facts.privileged_keys
    if not private or architecture.critic_keys or architecture.network != "towers":
        return architecture
    if not architecture.critic:
        _refuse_to_show(private)
    notice(f"Only the critic sees {', '.join(private)}. --critic-keys chooses otherwise.")
    return dataclasses.replace(architecture, critic_keys=private)


def make_team(config: BaseConfig, env: EnvSource) -> Team:
    _seed_weights(config)
    return Team.from_config(cast(TeamSpaces, env.spaces), config)


def make_players(config: BaseConfig, env: EnvSource) -> Players:
    _seed_weights(config)
    return Players.from_config(cast(GameSpaces, env.spaces), config)


def make_agent(
    config: BaseConfig,
    spaces: Spaces,
    make_policy: Callable[..., Any],
    arguments: dict[str, Any],
    privileged_keys: tuple[str, ...] = (),
) -> TensorDictAgent:
    architecture = Architecture.for_own_policy(config)
    if privileged_keys and isinstance(config, QLearningConfig) and not architecture.critic_keys:
        _refuse_to_show(privileged_keys)
    _seed_weights(config)
    return TensorDictAgent(make_policy, spaces, Front(spaces, architecture), **arguments)


def _refuse_to_show(private: tuple[str, ...]) -> NoReturn:
    keys = " ".join(private)
    raise InputError(
        f"The policy would see {keys}, which the env means for a critic alone. Add --ignore-keys {keys}, or "
        f"for sac, csac or td3 --critic-keys {keys}."
    )


def _seed_weights(config: BaseConfig) -> None:
    torch.manual_seed(derive_seed(config.seed, Stream.WEIGHTS))
