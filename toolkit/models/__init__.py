"""Agents, the built-in network and its parts, and the deployable policy."""

from toolkit.models.actor_critic import ActorCritic
from toolkit.models.agent import Agent
from toolkit.models.exploration import EpsilonGreedy, LastingNoise
from toolkit.models.games.players import Players
from toolkit.models.games.pool import Pool
from toolkit.models.networks.perceptron import Features, WithinBounds, perceptron
from toolkit.models.networks.sampling_actor import sampling_actor
from toolkit.models.policy import Policy
from toolkit.models.teams.team import Team
from toolkit.models.tensordict_agent import TensorDictAgent
from toolkit.spaces import Spaces

__all__ = [
    "ActorCritic",
    "Agent",
    "EpsilonGreedy",
    "Features",
    "LastingNoise",
    "Players",
    "Policy",
    "Pool",
    "Spaces",
    "Team",
    "TensorDictAgent",
    "WithinBounds",
    "perceptron",
    "sampling_actor",
]
