"""Running an `ActorCritic` one step at a time. A sample is the greedy action of its outputs plus noise."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs.gpu import CudaGraph, GpuOptions, upload
from toolkit.models.distribution import choose, choose_tensors, draw_noise
from toolkit.models.numpy_actor import NumpyActor
from toolkit.spaces import MASK, Arrays

if TYPE_CHECKING:
    from toolkit.models.actor_critic import ActorCritic


class Acting:
    def __init__(self, model: "ActorCritic", envs: int, gpu: GpuOptions = GpuOptions()) -> None:
        self._model, self._device, self._gpu, self._envs = model, model.device, gpu, envs
        self._in_numpy = NumpyActor(model) if NumpyActor.suits(model, envs) else None
        self._graph: CudaGraph | None = None
        self.state = np.zeros((envs, model.state_size), np.float32)

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        spaces = self._model.spaces
        noise = np.stack([draw_noise(spaces, generator, count) for generator in generators], 1)
        if (std := self._model.action_std()) is not None:
            noise[..., -spaces.continuous :] *= std.cpu().numpy()
        return noise

    def act(
        self, observations: Arrays, noise: np.ndarray | None, is_init: np.ndarray | None = None
    ) -> Arrays:
        spaces, decision = self._model.spaces, {}
        if self.state.size:
            decision["core_state"] = self.state if is_init is None else self.state * ~is_init[:, None]
        scores, *state = (
            [self._in_numpy(observations)] if self._in_numpy else self._run(observations | decision)
        )
        if state:
            self.state = decision["next_core_state"] = state[0]
        if not spaces.masked and MASK in observations:  # a deployed policy may be given one all the same
            scores[:, : sum(spaces.choices)][~observations[MASK]] = -np.inf
        decision["outputs"] = scores
        decision["action"] = choose(spaces, scores if noise is None else scores + noise)
        return decision

    def finish(self, decisions: Arrays) -> Arrays:
        with torch.inference_mode():
            given = self._tensors({"outputs": decisions.pop("outputs"), "action": decisions["action"]})
            log_prob = self._model.distribution(given["outputs"]).log_prob(given["action"])
        return decisions | {"action_log_prob": log_prob.numpy(force=True)}

    def _tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        return {
            key: upload(torch.from_numpy(array), self._device, self._gpu.pin_memory)
            for key, array in arrays.items()
        }

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        """The outputs, and the next state if there is one."""
        forward = functools.partial(_flat_outputs, self._model, list(inputs))
        if not (self._gpu.cuda_graphs and self._device.type == "cuda"):
            with torch.inference_mode():
                return [result.numpy(force=True) for result in forward(*self._tensors(inputs).values())]
        with torch.no_grad():  # a capture in inference mode can break the learner's later one
            # A graph has one shape, and the server asks for any number of rows.
            rows = len(next(iter(inputs.values())))
            padded = self._tensors(
                {key: np.resize(a, (self._envs, *a.shape[1:])) for key, a in inputs.items()}
            )
            self._graph = self._graph or CudaGraph(forward, list(padded.values()))
            return [result[:rows].numpy(force=True) for result in self._graph(*padded.values())]


class DeviceActing:
    def __init__(self, model: "ActorCritic", envs: int, gpu: GpuOptions) -> None:
        self._model, self._envs = model, envs
        self._captures = gpu.cuda_graphs and model.device.type == "cuda"
        self._graph: CudaGraph | None = None

    def draw(self, generator: torch.Generator, steps: int) -> Tensor:
        spaces, shape = self._model.spaces, (steps, self._envs)
        options: dict[str, Any] = {"device": self._model.device, "generator": generator}
        gumbel = -(-torch.rand(*shape, sum(spaces.choices), **options).clamp_min(1e-20).log()).log()
        normal, std = torch.randn(*shape, spaces.continuous, **options), self._model.action_std()
        return torch.cat([gumbel, normal if std is None else normal * std], -1)

    def act(self, inputs: dict[str, Tensor], noise: Tensor) -> dict[Any, Tensor]:
        forward = functools.partial(_flat_outputs, self._model, list(inputs))
        if self._graph is None and self._captures:
            self._graph = CudaGraph(forward, list(inputs.values()))
        outputs, *state = (self._graph or forward)(*inputs.values())
        decision = {"outputs": outputs, "action": choose_tensors(self._model.spaces, outputs + noise)}
        return decision | {"next_core_state": state[0]} if state else decision

    def finish(self, decisions: dict[Any, Tensor]) -> dict[Any, Tensor]:
        distribution = self._model.distribution(decisions.pop("outputs"))
        return decisions | {"action_log_prob": distribution.log_prob(decisions["action"])}


def _flat_outputs(model: "ActorCritic", keys: Sequence[str], *tensors: Tensor) -> list[Tensor]:
    """A function of tensors alone, for a CUDA graph. A missing state is left out."""
    return [part for part in model.outputs(dict(zip(keys, tensors, strict=True))) if part is not None]
