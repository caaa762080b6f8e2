"""Running any agent one step at a time, for a batch of envs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs import Mode, compiled, undisturbed
from toolkit.graphs.gpu import GpuOptions, download, upload
from toolkit.models.decider import Decider, Tensors
from toolkit.models.distribution import choose, choose_tensors, draw_noise, draw_noise_tensors
from toolkit.models.networks.encoders import Convolutions
from toolkit.spaces import MASK, Arrays


class Actor:
    """It follows the agent's weights as they change.

    Noise is drawn once for a batch. If the agent `gives_outputs`, a sample is the greedy action of those plus
    the noise. Otherwise the noise is a seed for torch's generator, from which the agent draws.
    """

    def __init__(self, agent: Decider, envs: int, gpu: GpuOptions = GpuOptions()) -> None:
        self._agent, self._spaces, self._device = agent, agent.spaces, agent.device
        self._envs, self._gpu = envs, gpu
        self._captures = gpu.cuda_graphs and self._device.type == "cuda"
        self._in_numpy = agent.in_numpy(envs)
        self.state = np.zeros((envs, agent.state_size), np.float32)

        def sample(keys: tuple[str, ...], *tensors: Tensor) -> tuple[tuple[Any, ...], list[Tensor]]:
            decision = agent.decide(dict(zip(keys, tensors, strict=True)), sample=True)
            return tuple(decision), list(decision.values())

        # A graph pays where TensorDicts and distributions cost more than the network, and for convolutions.
        convolves = self._device.type == "cpu" and any(isinstance(x, Convolutions) for x in agent.modules())
        traces = self._traces = gpu.compiles and (convolves or not agent.gives_outputs)
        mode = Mode(["cpu"] if traces else [], gpu.cuda_graphs, traces=traces)
        self._graph = compiled(sample, mode, subject="The policy" if gpu.reports else None)

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        """Noise for `count` steps from each generator, as (count, generators, ...)."""
        self._graph.refresh()
        if not self._agent.gives_outputs:
            return np.stack([generator.integers(2**31, size=count) for generator in generators], 1)
        noise = np.stack([draw_noise(self._spaces, generator, count) for generator in generators], 1)
        if (std := self._agent.action_std()) is not None:
            noise[..., -self._spaces.continuous :] *= std.cpu().numpy()
        return noise

    def act(
        self, observations: Arrays, noise: np.ndarray | None, is_init: np.ndarray | None = None
    ) -> Arrays:
        """The `action` rows, greedy if there is no noise, and whatever else the batch should keep.

        A recurrent agent also gives `core_state` and `next_core_state`. It forgets where `is_init` is set.
        """
        state = {}
        if self.state.size:
            state["core_state"] = self.state if is_init is None else self.state * ~is_init[:, None]
        if self._agent.gives_outputs:
            decision = self._choose(observations, state, noise)
        else:
            rows = len(next(iter(observations.values())))
            starts = np.zeros((rows, 1), bool) if is_init is None else is_init[:, None]
            seed = None if noise is None else int(noise[0])
            decision = self._in_torch(observations | state | {"is_init": starts}, seed)
        self.state = decision.get("next_core_state", self.state)
        return decision | state

    def play(
        self, observations: Arrays, generator: np.random.Generator | None, is_init: np.ndarray | None = None
    ) -> np.ndarray:
        """The action rows alone: sampled with `generator`, or else greedy."""
        rows = len(next(iter(observations.values())))
        noise = None if generator is None else self.draw([generator], rows)[:, 0]
        return self.act(observations, noise, is_init)["action"]

    def finish(self, decisions: Arrays) -> Arrays:
        """Add the densities, which cost less for many steps at once. The weights must be those that acted."""
        if not self._agent.gives_outputs:
            return decisions
        with torch.inference_mode():
            given = self._upload({"outputs": decisions.pop("outputs"), "action": decisions["action"]})
            log_prob = self._agent.log_prob(given["outputs"], given["action"])
        return decisions | {"action_log_prob": log_prob.numpy(force=True)}

    # The same three for envs that live on the agent's device. Their caller keeps the recurrent state.

    def draw_tensors(self, generator: torch.Generator, steps: int) -> Tensor:
        self._graph.refresh()
        if not self._agent.gives_outputs:
            return torch.randint(2**31, (steps,), generator=generator, device=generator.device).cpu()
        return draw_noise_tensors(
            self._spaces, generator, self._device, self._agent.action_std(), steps, self._envs
        )

    def act_on_tensors(self, inputs: Tensors, noise: Tensor) -> Tensors:
        if not self._agent.gives_outputs:
            return self._decide(inputs, int(noise))
        decision = self._decide(inputs, None)
        return decision | {"action": choose_tensors(self._spaces, decision["outputs"] + noise)}

    def finish_tensors(self, decisions: Tensors) -> Tensors:
        if self._agent.gives_outputs:
            decisions["action_log_prob"] = self._agent.log_prob(decisions.pop("outputs"), decisions["action"])
        return decisions

    def _choose(self, observations: Arrays, state: Arrays, noise: np.ndarray | None) -> Arrays:
        if self._in_numpy:
            decision = {"outputs": self._in_numpy(observations)}
        else:
            decision = self._in_torch(observations | state, None)
        outputs = decision["outputs"]
        if not self._spaces.masked and MASK in observations:  # a deployed policy may be given one even so
            outputs[:, : sum(self._spaces.choices)][~observations[MASK]] = -np.inf
        decision["action"] = choose(self._spaces, outputs if noise is None else outputs + noise)
        return decision

    def _in_torch(self, inputs: Arrays, seed: int | None) -> Arrays:
        rows = len(next(iter(inputs.values())))
        if self._captures:  # a graph has one shape, and the server asks for any number of rows
            inputs = {key: np.resize(array, (self._envs, *array.shape[1:])) for key, array in inputs.items()}
        # Inference mode is faster, but a graph that is made in it can break the learner's later one.
        has_graph = self._captures or self._traces or not self._agent.gives_outputs
        with torch.no_grad() if has_graph else torch.inference_mode():
            decision = download(self._decide(self._upload(inputs), seed))
        # Copies, because an output may be a view of a weight.
        return {key: tensor.detach().numpy()[:rows].copy() for key, tensor in decision.items()}

    def _decide(self, inputs: Tensors, seed: int | None) -> Tensors:
        if seed is None and not self._agent.gives_outputs:
            return self._agent.decide(inputs, sample=False)
        if threading.current_thread() is not threading.main_thread():
            # Tracing and seeding affect the whole process, so a collector thread does neither.
            with undisturbed:
                return self._agent.decide(inputs, sample=True)
        if seed is None:
            return self._sample(inputs)
        with _seeded(seed, self._device):
            return self._sample(inputs)

    def _sample(self, inputs: Tensors) -> Tensors:
        if len(next(iter(inputs.values()))) != self._envs:
            return self._agent.decide(inputs, sample=True)
        keys, results = self._graph(tuple(inputs), [tensor.contiguous() for tensor in inputs.values()])
        return dict(zip(keys, results, strict=True))

    def _upload(self, arrays: Arrays) -> Tensors:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return upload(tensors, self._device, self._gpu.pin_memory)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The learner's own stream goes on afterwards as if nothing had been drawn."""
    on_card = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_card else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
