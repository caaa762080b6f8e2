"""All that a run, a collector, evaluation, video and export know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from toolkit.graphs.gpu import GpuOptions
from toolkit.models.deployed import Deployed
from toolkit.spaces import Arrays, Leaf, Spaces


class Actor(Protocol):
    """Chooses action rows for a batch of envs, in NumPy."""

    state: np.ndarray
    """One row of recurrent state for each env."""

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        """What makes actions random: `count` rows from each generator, as (count, generators, ...)."""

    def act(
        self, observations: Arrays, noise: np.ndarray | None, is_init: np.ndarray | None = None
    ) -> Arrays:
        """The `action` rows, greedy if there is no noise, and whatever else the batch should keep.

        A recurrent agent also gives `core_state` and `next_core_state`. It forgets where `is_init` is set.
        """

    def finish(self, decisions: Arrays) -> Arrays:
        """Do what is cheaper for many decisions at once. The weights must be those that made them."""


class DeviceActor(Protocol):
    """An `Actor` for tensors on the agent's device. Its caller keeps `core_state` and `is_init`."""

    def draw(self, generator: torch.Generator, steps: int) -> Tensor: ...

    def act(self, inputs: dict[str, Tensor], noise: Tensor) -> dict[Any, Tensor]: ...

    def finish(self, decisions: dict[Any, Tensor]) -> dict[Any, Tensor]: ...


class Agent(nn.Module, ABC):
    """What acts: an `ActorCritic`, a `TensorDictAgent` or a `Team`. Workers are sent its `state_dict`."""

    spaces: Spaces
    state_size: int
    """The width of its recurrent state, or 0."""
    actor_leaves: list[Leaf]
    """The parts of an observation that acting needs."""

    @property
    def device(self) -> torch.device:
        weight = next(self.parameters(), None)
        return torch.device("cpu") if weight is None else weight.device

    def tensors(self) -> list[Tensor]:
        """All that `to` moves."""
        return [*self.parameters(), *self.buffers()]

    @abstractmethod
    def acting(self, envs: int, gpu: GpuOptions = GpuOptions()) -> Actor:
        """An actor for that many envs, which follows this agent's weights as they change."""

    @abstractmethod
    def acting_on_device(self, envs: int, gpu: GpuOptions = GpuOptions()) -> DeviceActor:
        """The same, for envs that live on the agent's device."""

    @abstractmethod
    def greedy(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The most likely action rows, and the next recurrent state."""

    @abstractmethod
    def value(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """The expected return in the env's units, or None if the agent has no critic."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain data from which a stored run builds it again."""

    def probabilities(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """The chance of each option of each discrete choice, or None if the agent does not tell."""
        return None

    def deployed(self) -> Deployed:
        """The greedy policy as one function, from raw observations to legal actions."""
        return Deployed(self)

    def arrange(self, batch: TensorDict) -> TensorDict:
        """A collected batch, under the keys and in the shapes that this agent's losses read."""
        return batch

    def observe(self, batch: TensorDict, total: Callable[[Tensor], Tensor] = lambda sums: sums) -> None:
        """Add a collected batch to the normalisers. `total` sums over ranks, so that they stay the same."""
        self.add_statistics([total(sums) for sums in self.statistics(batch)])

    def statistics(self, batch: TensorDict) -> list[Tensor]:
        """Each normaliser's sums over a batch."""
        return []

    def add_statistics(self, statistics: list[Tensor]) -> None:
        """Take in what `statistics` gave, or the sum of several of its results."""

    def metrics(self) -> dict[str, Tensor]:
        """Numbers to log after each batch."""
        return {}
