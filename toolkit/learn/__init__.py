"""Advantages, optimisers and the update step."""

from toolkit.learn.advantages import add_values, explained_variance, standardize
from toolkit.learn.learner import Learner
from toolkit.learn.replay import ReplayMemory, batch_buffer, passes

__all__ = [
    "Learner",
    "ReplayMemory",
    "add_values",
    "batch_buffer",
    "explained_variance",
    "passes",
    "standardize",
]
