"""Running a TorchRL policy one step at a time. Its noise is a seed for torch's generator."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs.closure import Closure
from toolkit.graphs.gpu import CudaGraph, GpuOptions, TensorFunction, upload
from toolkit.graphs.native import Program
from toolkit.graphs.tracing import NotTraced, Traced, trace
from toolkit.spaces import Arrays

if TYPE_CHECKING:
    from toolkit.models.tensordict_agent import TensorDictAgent

_MOST_TRACES = 3


class TensorDictActing:
    """It samples through a traced graph if it can: TensorDicts and distributions cost more than the network.

    Tracing and seeding affect the whole process, so a collector thread does neither.
    """

    def __init__(self, agent: "TensorDictAgent", envs: int, options: GpuOptions) -> None:
        self._agent, self._envs, self._options = agent, envs, options
        self._traces_left = _MOST_TRACES
        self._traced: tuple[TensorFunction, list[str], list[Any], Closure] | None = None

    def draw(self, generator: torch.Generator, steps: int) -> Tensor:
        self.refresh()
        return torch.randint(2**31, (steps,), generator=generator, device=generator.device).cpu()

    def refresh(self) -> None:
        if self._traced and self._traced[-1].changes():
            self._traced = None

    @torch.no_grad()
    def act(self, inputs: dict[str, Tensor], noise: Any) -> dict[Any, Tensor]:
        if noise is None or threading.current_thread() is not threading.main_thread():
            return self._agent._decide(inputs, sample=noise is not None)
        is_whole = len(next(iter(inputs.values()))) == self._envs
        if is_whole and self._traced is None and self._traces_left:
            self._trace(inputs)
        with _seeded(int(noise), self._agent.device):
            if not (is_whole and self._traced and self._traced[1] == list(inputs)):
                return self._agent._decide(inputs, sample=True)
            sample, _, keys, _ = self._traced
            results = sample(*[tensor.contiguous() for tensor in inputs.values()])
            return dict(zip(keys, results, strict=True))

    def finish(self, decisions: dict[Any, Any]) -> dict[Any, Any]:
        return decisions

    def _trace(self, inputs: dict[str, Tensor]) -> None:
        keys: list[Any] = []

        def sample(*tensors: Tensor) -> list[Tensor]:
            decision = self._agent._decide(dict(zip(inputs, tensors, strict=True)), sample=True)
            keys[:] = decision
            return list(decision.values())

        self._traces_left -= 1
        closure = Closure(self._agent)
        restore = closure.checkpoint()
        with suppress(NotTraced):
            example = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs.values()]
            traced = trace(sample, example)
            if not closure.changes() and closure.has_left_generators():
                self._traced = (self._fastest(traced, example), list(inputs), keys, closure)
        restore()
        self._traces_left *= self._traced is not None

    def _fastest(self, traced: Traced, example: Sequence[Tensor]) -> TensorFunction:
        function, inputs = traced.graph.forward, traced.inputs(example)
        if self._options.cuda_graphs and example[0].is_cuda:
            function = CudaGraph(function, inputs, len(traced.state))
        elif self._options.compiles and example[0].is_cpu:
            with suppress(Exception):  # the graph as it is will do; the update reports a missing compiler
                function = Program(traced.graph, inputs)
        return lambda *tensors: function(*traced.inputs(tensors))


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
        inputs = {
            key: upload(torch.from_numpy(array), self._device, self._gpu.pin_memory)
            for key, array in (observations | state | {"is_init": is_init}).items()
        }
        decided = self._acting.act(inputs, None if noise is None else noise[0])
        # Copies, because an output may be a view of a weight.
        decision = {key: tensor.numpy(force=True).copy() for key, tensor in decided.items()}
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
