"""Lending an agent to the CPU, where a few envs are answered before a card has started its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs.gpu import download
from toolkit.models.agent import Agent

_MOST_MULTIPLICATIONS, _MOST_WEIGHTS = 2**22, 2**20


class OnHost:
    """The agent itself moves, and not a copy, so that acting sees all that a recipe changes in it."""

    def __init__(self, agent: Agent, envs: int, is_allowed: bool) -> None:
        self._agent = agent
        self._copies: dict[Tensor, Tensor] = {}  # kept, so that a graph finds them in the same place
        weights = sum(weight.numel() for weight in agent.parameters())
        is_small = weights <= _MOST_WEIGHTS and envs * weights <= _MOST_MULTIPLICATIONS
        self._moves = is_allowed and is_small and agent.device.type == "cuda" and not agent.spaces.has_images
        if self._moves:
            self._moves = self._can_act(envs)

    @contextmanager
    def lent(self, keeps_changes: bool = True) -> Iterator[None]:
        if not self._moves:
            yield
            return
        on_card = {tensor: tensor.data for tensor in self._agent.tensors() if tensor.is_cuda}
        arrived = download(on_card)
        self._copies = {tensor: self._copy(tensor, values) for tensor, values in arrived.items()}
        try:
            for tensor, values in self._copies.items():
                tensor.data = values
            yield
        finally:
            for tensor, values in on_card.items():
                if keeps_changes and not torch.equal(tensor.data, arrived[tensor]):
                    values = values.copy_(tensor.data) if values.shape == tensor.shape else tensor.to(values)
                tensor.data = values
            if keeps_changes and any(tensor not in on_card for tensor in self._agent.tensors()):
                self._agent.to(self._agent.device)  # a buffer was replaced

    def _copy(self, tensor: Tensor, values: Tensor) -> Tensor:
        old = self._copies.get(tensor)
        return old.copy_(values) if old is not None and old.shape == values.shape else values.clone()

    def _can_act(self, envs: int) -> bool:
        """Not if it holds tensors on the card other than its parameters and buffers."""
        try:
            with self.lent(keeps_changes=False), torch.random.fork_rng(devices=[]):
                actor = self._agent.acting(envs)
                [noise] = actor.draw([np.random.default_rng(0)] * envs, 1)
                actor.act(self._agent.spaces.empty_observations(envs), noise, np.ones(envs, bool))
        except Exception:
            return False
        return True
