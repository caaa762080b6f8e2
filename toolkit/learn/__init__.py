"""Advantages, optimisers and the update step."""

from toolkit.learn.advantages import (
    add_values,
    explained_variance,
    gae_despite_lag,
    returns_to_go,
    standardize,
)
from toolkit.learn.learner import Learner
from toolkit.learn.off_policy import OffPolicyConfig, Replay
from toolkit.learn.replay import ReplayMemory, batch_buffer, passes
from toolkit.learn.update import Update

__all__ = [
    "Learner",
    "OffPolicyConfig",
    "Replay",
    "ReplayMemory",
    "Update",
    "add_values",
    "batch_buffer",
    "explained_variance",
    "gae_despite_lag",
    "passes",
    "returns_to_go",
    "standardize",
]
