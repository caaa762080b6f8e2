"""Running a model on NumPy observations, one step at a time."""

import numpy as np
import torch

from toolkit.models.actor_critic import ActorCritic
from toolkit.models.distribution import choose
from toolkit.spaces import Arrays


class Acting:
    """Chooses action rows for a batch of envs. Collectors, evaluation and `Policy` all act through it."""

    def __init__(self, model: ActorCritic) -> None:
        self.model = model
        self._device = model.device

    def tensors(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(array).to(self._device) for key, array in arrays.items()}

    def scale_noise(self, noise: np.ndarray) -> np.ndarray:
        """Unit noise from `draw_noise`, at the policy's present standard deviation."""
        std = self.model.action_std()
        if std is not None:
            noise[..., -self.model.spaces.continuous :] *= std.cpu().numpy()
        return noise

    def act(self, observations: Arrays, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Action rows, greedy if there is no noise, and the outputs that they were drawn from."""
        with torch.inference_mode():
            outputs = self.model.network.act(self.tensors(observations)).numpy(force=True)
        return choose(self.model.spaces, outputs if noise is None else outputs + noise), outputs

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            given = self.tensors({"outputs": outputs, "actions": actions})
            return self.model.distribution(given["outputs"]).log_prob(given["actions"]).numpy(force=True)
