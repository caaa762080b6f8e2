"""Stepping along a given gradient: a learner's own weights, or those that A3C's workers share."""

import functools
from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from toolkit.config.base import BaseConfig
from toolkit.learn.flat_optimizer import FlatOptimizer, Rule
from toolkit.learn.update import Update, split


class Stepper:
    def __init__(self, optimizer: FlatOptimizer, config: BaseConfig, updates: int) -> None:
        self._own = optimizer.tensors
        self.stepped = dict(optimizer.tensors)
        self._update = Update(
            functools.partial(_apply, optimizer.rule), config, optimizers=(), updates=updates
        )
        self.compiled_elsewhere = False

    @property
    def compiled(self) -> bool:
        return self._update.compiled or self.compiled_elsewhere

    def apply(self, gradient: Tensor) -> dict[str, float]:
        # As the step's batch, because a check works on copies of that, and so leaves other workers alone.
        entries = self.stepped | {"gradient": gradient.to(self.stepped["weights"].device)}
        return self._update._metrics(self._update._take_all(split(entries, torch.Size(), None)))

    def shared_copy(self) -> dict[str, Tensor]:
        """The weights and the optimiser's statistics, in shared memory."""
        names = self._own.keys() - {"lr", "active"}
        return {name: self._own[name].to("cpu", copy=True).share_memory_() for name in names}

    def share(self, shared: Mapping[str, Tensor]) -> None:
        """Step `shared` from now on."""
        # The first call writes whole tensors back, which would undo the steps of other workers.
        self.stepped.update({name: own.to("cpu", copy=True) for name, own in self._own.items()})
        self.apply(torch.ones_like(self.stepped["weights"]))
        self.stepped.update(shared)

    def load(self, shared: Mapping[str, Tensor], names: Sequence[str]) -> None:
        for name in names:
            self._own[name].copy_(shared[name])


def _apply(rule: Rule, batch: TensorDict) -> dict[str, Tensor]:
    return {"grad_norm": rule.apply(dict(batch.items()), batch["gradient"])}
