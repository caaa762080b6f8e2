"""Advantages, optimisers and the update step."""

from toolkit.config.bases import OffPolicyConfig
from toolkit.learn.advantages import (
    add_values,
    explained_variance,
    gae_despite_lag,
    returns_to_go,
    standardize,
)
from toolkit.learn.atoms import onto_atoms
from toolkit.learn.buffers import ReplayMemory, batch_buffer, passes
from toolkit.learn.learner import Learner
from toolkit.learn.optimizer import make_optimizer
from toolkit.learn.replay import Replay
from toolkit.learn.shared_features import add_features
from toolkit.learn.update import Update

__all__ = [
    "Learner",
    "OffPolicyConfig",
    "Replay",
    "ReplayMemory",
    "Update",
    "add_features",
    "add_values",
    "batch_buffer",
    "explained_variance",
    "gae_despite_lag",
    "make_optimizer",
    "onto_atoms",
    "passes",
    "returns_to_go",
    "standardize",
]
