"""Running a model on NumPy observations, one step at a time."""

import functools

import numpy as np
import torch

from toolkit.graphs.gpu import CudaGraph, GpuOptions, upload
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.distribution import choose
from toolkit.models.numpy_actor import NumpyActor
from toolkit.spaces import Arrays


class Acting:
    """Chooses action rows for a batch of envs. Collectors, evaluation and `Policy` all act through it."""

    def __init__(self, model: ActorCritic, envs: int, gpu: GpuOptions = GpuOptions()) -> None:
        self.model = model
        self._device, self._gpu, self._envs = model.device, gpu, envs
        self._in_numpy = NumpyActor(model) if NumpyActor.suits(model, envs) else None
        self._graph: CudaGraph | None = None
        self.state = np.zeros((envs, model.network.state_size), np.float32)

    def tensors(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {
            key: upload(torch.from_numpy(array), self._device, self._gpu.pin_memory)
            for key, array in arrays.items()
        }

    def scale_noise(self, noise: np.ndarray) -> np.ndarray:
        """Unit noise from `draw_noise`, at the policy's present standard deviation."""
        std = self.model.action_std()
        if std is not None:
            noise[..., -self.model.spaces.continuous :] *= std.cpu().numpy()
        return noise

    def act(
        self, observations: Arrays, noise: np.ndarray | None, is_init: np.ndarray | None = None
    ) -> Arrays:
        """The `action` rows, greedy if there is no noise, and the `outputs` that they were drawn from.

        A recurrent model also gives `core_state` and `next_core_state`. It forgets where `is_init` is set.
        """
        decision = {}
        if self.state.size:
            decision["core_state"] = self.state if is_init is None else self.state * ~is_init[:, None]
        scores, *state = (
            [self._in_numpy(observations)] if self._in_numpy else self._run(observations | decision)
        )
        if state:
            self.state = decision["next_core_state"] = state[0]
        decision["outputs"] = scores
        decision["action"] = choose(self.model.spaces, scores if noise is None else scores + noise)
        return decision

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            given = self.tensors({"outputs": outputs, "actions": actions})
            return self.model.distribution(given["outputs"]).log_prob(given["actions"]).numpy(force=True)

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        """The outputs, and the next state if there is one."""
        forward = functools.partial(self.model._flat_outputs, list(inputs))
        if not (self._gpu.cuda_graphs and self._device.type == "cuda"):
            with torch.inference_mode():
                return [result.numpy(force=True) for result in forward(*self.tensors(inputs).values())]
        with torch.no_grad():  # a capture in inference mode can break the learner's later one
            # A graph has one shape, and the server asks for any number of rows.
            rows = len(next(iter(inputs.values())))
            padded = self.tensors(
                {key: np.resize(a, (self._envs, *a.shape[1:])) for key, a in inputs.items()}
            )
            self._graph = self._graph or CudaGraph(forward, list(padded.values()))
            return [result[:rows].numpy(force=True) for result in self._graph(*padded.values())]
