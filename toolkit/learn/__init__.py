"""Advantages, optimisers and the update step."""

from toolkit.learn.advantages import add_values, explained_variance, standardize
from toolkit.learn.learner import Learner
from toolkit.learn.replay import batch_buffer

__all__ = ["Learner", "add_values", "batch_buffer", "explained_variance", "standardize"]
