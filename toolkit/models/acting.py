"""Running an `ActorCritic` one step at a time. A sample is the greedy action of its outputs plus noise."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs import Mode
from toolkit.graphs.gpu import GpuOptions
from toolkit.models.distribution import choose, choose_tensors, draw_noise
from toolkit.models.forward import Forward, Tensors, as_arrays, as_tensors
from toolkit.models.numpy_actor import NumpyActor
from toolkit.spaces import MASK, Arrays

if TYPE_CHECKING:
    from toolkit.models.actor_critic import ActorCritic


class Acting:
    def __init__(self, model: "ActorCritic", envs: int, gpu: GpuOptions = GpuOptions()) -> None:
        self._model, self._device, self._gpu, self._envs = model, model.device, gpu, envs
        self._in_numpy = NumpyActor(model) if NumpyActor.suits(model, envs) else None
        self._forward = _forward(model, envs, gpu)
        self.state = np.zeros((envs, model.state_size), np.float32)

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        self._forward.refresh()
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
            arrays = {"outputs": decisions.pop("outputs"), "action": decisions["action"]}
            given = as_tensors(arrays, self._device, self._gpu)
            log_prob = self._model.distribution(given["outputs"]).log_prob(given["action"])
        return decisions | {"action_log_prob": log_prob.numpy(force=True)}

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        """The outputs, and the next state if there is one."""
        rows, captures = (
            len(next(iter(inputs.values()))),
            self._gpu.cuda_graphs and self._device.type == "cuda",
        )
        if captures:  # a graph has one shape, and the server asks for any number of rows
            inputs = {key: np.resize(array, (self._envs, *array.shape[1:])) for key, array in inputs.items()}
        # A capture in inference mode can break the learner's later one.
        with torch.no_grad() if captures else torch.inference_mode():
            results = as_arrays(self._forward(as_tensors(inputs, self._device, self._gpu)))
        return [result[:rows] for result in results.values()]


class DeviceActing:
    def __init__(self, model: "ActorCritic", envs: int, gpu: GpuOptions) -> None:
        self._model, self._envs, self._forward = model, envs, _forward(model, envs, gpu)

    def draw(self, generator: torch.Generator, steps: int) -> Tensor:
        self._forward.refresh()
        spaces, shape = self._model.spaces, (steps, self._envs)
        options: dict[str, Any] = {"device": self._model.device, "generator": generator}
        gumbel = -(-torch.rand(*shape, sum(spaces.choices), **options).clamp_min(1e-20).log()).log()
        normal, std = torch.randn(*shape, spaces.continuous, **options), self._model.action_std()
        return torch.cat([gumbel, normal if std is None else normal * std], -1)

    def act(self, inputs: dict[str, Tensor], noise: Tensor) -> dict[Any, Tensor]:
        decision = self._forward(inputs)
        return decision | {"action": choose_tensors(self._model.spaces, decision["outputs"] + noise)}

    def finish(self, decisions: dict[Any, Tensor]) -> dict[Any, Tensor]:
        distribution = self._model.distribution(decisions.pop("outputs"))
        return decisions | {"action_log_prob": distribution.log_prob(decisions["action"])}


def _forward(model: "ActorCritic", envs: int, gpu: GpuOptions) -> Forward:
    def outputs(inputs: Tensors) -> Tensors:
        scores, state = model.outputs(inputs)
        return {"outputs": scores} if state is None else {"outputs": scores, "next_core_state": state}

    return Forward(outputs, envs, Mode(captures=gpu.cuda_graphs), gpu.reports)
