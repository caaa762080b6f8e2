"""Making a run's agent. Torch is seeded alike on every rank, so they all start from the same weights."""

from collections.abc import Callable
from typing import Any, cast

import torch

from toolkit.config.base import BaseConfig
from toolkit.models import ActorCritic, Team, TensorDictAgent
from toolkit.models.architecture import Architecture
from toolkit.models.networks.front import Front
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces import Spaces
from toolkit.spaces.joint import TeamSpaces


def make_model(config: BaseConfig, spaces: Spaces) -> ActorCritic:
    _seed_weights(config)
    return ActorCritic.from_config(spaces, config)


def make_team(config: BaseConfig, spaces: Spaces) -> Team:
    _seed_weights(config)
    return Team.from_config(cast(TeamSpaces, spaces), config)


def make_agent(
    config: BaseConfig, spaces: Spaces, make_policy: Callable[..., Any], arguments: dict[str, Any]
) -> TensorDictAgent:
    _seed_weights(config)
    return TensorDictAgent(
        make_policy, spaces, Front(spaces, Architecture.for_own_policy(config)), **arguments
    )


def _seed_weights(config: BaseConfig) -> None:
    torch.manual_seed(derive_seed(config.seed, Stream.WEIGHTS))
