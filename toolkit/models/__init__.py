"""Networks, their action distribution and normalisers, and the deployable policy."""

from toolkit.models.actor_critic import ActorCritic
from toolkit.models.policy import Policy

__all__ = ["ActorCritic", "Policy"]
