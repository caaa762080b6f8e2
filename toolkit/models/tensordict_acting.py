"""Running a TorchRL policy one step at a time. Its noise is a seed for torch's generator."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs import Mode
from toolkit.graphs.gpu import GpuOptions
from toolkit.models.forward import Forward, as_arrays, as_tensors
from toolkit.spaces import Arrays

if TYPE_CHECKING:
    from toolkit.models.tensordict_agent import TensorDictAgent


class TensorDictActing:
    """It samples through a graph if it can: TensorDicts and distributions cost more than the network."""

    def __init__(self, agent: "TensorDictAgent", envs: int, options: GpuOptions) -> None:
        self._agent, self._device = agent, agent.device
        mode = Mode(["cpu"] * options.compiles, options.cuda_graphs, traces=options.compiles)
        self._sample = Forward(functools.partial(agent._decide, sample=True), envs, mode, options.reports)

    def draw(self, generator: torch.Generator, steps: int) -> Tensor:
        self.refresh()
        return torch.randint(2**31, (steps,), generator=generator, device=generator.device).cpu()

    def refresh(self) -> None:
        self._sample.refresh()

    @torch.no_grad()
    def act(self, inputs: dict[str, Tensor], noise: Any) -> dict[Any, Tensor]:
        if noise is None:
            return self._agent._decide(inputs, sample=False)
        if threading.current_thread() is not threading.main_thread():  # seeding affects the whole process
            return self._sample(inputs)
        with _seeded(int(noise), self._device):
            return self._sample(inputs)

    def finish(self, decisions: dict[Any, Any]) -> dict[Any, Any]:
        return decisions


class NumpyFront:
    def __init__(self, agent: "TensorDictAgent", envs: int, gpu: GpuOptions) -> None:
        self._acting, self._device, self._gpu = TensorDictActing(agent, envs, gpu), agent.device, gpu
        self.state = np.zeros((envs, agent.state_size), np.float32)

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        self._acting.refresh()
        return np.stack([generator.integers(2**31, size=count) for generator in generators], 1)

    def act(
        self, observations: Arrays, noise: np.ndarray | None, is_init: np.ndarray | None = None
    ) -> Arrays:
        rows = len(next(iter(observations.values())))
        is_init = np.zeros((rows, 1), bool) if is_init is None else is_init[:, None]
        state = {"core_state": self.state * ~is_init} if self.state.size else {}
        inputs = as_tensors(observations | state | {"is_init": is_init}, self._device, self._gpu)
        decision = as_arrays(self._acting.act(inputs, None if noise is None else noise[0]))
        self.state = decision.get("next_core_state", self.state)
        return decision | state

    def finish(self, decisions: Arrays) -> Arrays:
        return decisions


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The learner's own stream goes on afterwards as if nothing had been drawn."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
