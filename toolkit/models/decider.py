"""A policy as functions of tensors. Acting and export are built on these alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.spaces import Arrays, Leaf, Spaces

Tensors = dict[Any, Tensor]


class Decider(nn.Module, ABC):
    spaces: Spaces
    state_size: int
    """The width of its recurrent state, or 0."""
    actor_leaves: list[Leaf]
    """The parts of an observation that acting needs."""
    gives_outputs = False
    """Whether it leaves sampling to the actor, which can then give each env a random stream of its own."""
    samples = False
    """Whether it samples once it is trained, unless it is told otherwise."""

    @property
    def device(self) -> torch.device:
        weight = next(self.parameters(), None)
        return torch.device("cpu") if weight is None else weight.device

    @abstractmethod
    def greedy(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The most likely action rows, and the next recurrent state."""

    @abstractmethod
    def value(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """The expected return in the env's units, or None if the agent has no critic."""

    def probabilities(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """The chance of each option of each discrete choice, or None if the agent does not tell."""
        return None

    def decide(self, inputs: Mapping[str, Tensor], sample: bool) -> Tensors:
        """The `action` rows, or if it `gives_outputs` the logits and means as `outputs`.

        A recurrent one adds `next_core_state`. The batch keeps any other entry.
        """
        action, state = self.greedy(inputs)
        return with_state({"action": action}, state)

    def action_std(self) -> Tensor | None:
        """The standard deviation of each continuous action around its mean in `outputs`."""
        return None

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError("An agent that gives outputs must also give their densities.")

    def in_numpy(self, envs: int) -> Callable[[Arrays], np.ndarray] | None:
        """A function from observations to `outputs`, where NumPy is faster than torch for that many envs."""
        return None


def with_state(decision: Tensors, state: Tensor | None) -> Tensors:
    return decision if state is None else decision | {"next_core_state": state}
