"""What a run trains, saves and sends to its workers."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from toolkit.graphs.gpu import GpuOptions
from toolkit.models.actor import Actor
from toolkit.models.decider import Decider
from toolkit.models.deployed import Deployed
from toolkit.models.normalizer import Normalizer
from toolkit.parallel import Ranks


class Agent(Decider):
    """What acts: an `ActorCritic`, a `TensorDictAgent`, a `Team` or `Players`. Workers get its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.normalizer = Normalizer()

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain data from which a stored run builds it again."""

    def tensors(self) -> list[Tensor]:
        """All that `to` moves."""
        return [*self.parameters(), *self.buffers()]

    def acting(self, envs: int, gpu: GpuOptions = GpuOptions()) -> Actor:
        """An actor for that many envs, which follows this agent's weights as they change."""
        return Actor(self, envs, gpu)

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
        return self.normalizer.statistics(batch, batch)

    def add_statistics(self, statistics: list[Tensor]) -> None:
        """Take in what `statistics` gave, or the sum of several of its results."""
        self.normalizer.add_statistics(statistics)

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        """Raw rewards in the units that the critic predicts."""
        return self.normalizer.scale_rewards(rewards)

    def unscale_value(self, value: Tensor) -> Tensor:
        """A critic's prediction in the env's own units."""
        return self.normalizer.unscale_value(value)

    def metrics(self) -> dict[str, Tensor]:
        """Numbers to log after each batch."""
        return {}


def with_steps(parts: Mapping[str, TensorDict], ranks: Ranks | None) -> dict[str, TensorDict]:
    """Those of several policies' batches that have a step to learn from, on any rank."""
    steps = torch.stack([part["collector", "mask"].sum() for part in parts.values()])
    counts = (ranks or Ranks()).sum(steps).tolist()
    return {title: part for (title, part), count in zip(parts.items(), counts, strict=True) if count}


def share_statistics(agents: Iterable[Agent], statistics: list[Tensor]) -> None:
    """Give each its own, from a list that has them all in turn."""
    for agent in agents:
        count = agent.normalizer.statistics_count
        agent.add_statistics(statistics[:count])
        statistics = statistics[count:]
