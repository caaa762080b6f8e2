"""Running a model on NumPy observations, one step at a time."""

import numpy as np
import torch

from toolkit.models.actor_critic import ActorCritic
from toolkit.models.distribution import choose
from toolkit.spaces import Arrays


class Acting:
    """Chooses action rows for a batch of envs. Collectors, evaluation and `Policy` all act through it."""

    def __init__(self, model: ActorCritic, envs: int) -> None:
        self.model = model
        self._device = model.device
        self.state = np.zeros((envs, model.network.state_size), np.float32)

    def tensors(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(array).to(self._device) for key, array in arrays.items()}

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
        with torch.inference_mode():
            outputs, state = self.model.outputs(self.tensors(observations | decision))
        if state is not None:
            self.state = decision["next_core_state"] = state.numpy(force=True)
        decision["outputs"] = scores = outputs.numpy(force=True)
        decision["action"] = choose(self.model.spaces, scores if noise is None else scores + noise)
        return decision

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            given = self.tensors({"outputs": outputs, "actions": actions})
            return self.model.distribution(given["outputs"]).log_prob(given["actions"]).numpy(force=True)
