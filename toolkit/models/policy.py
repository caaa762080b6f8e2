"""A trained model as a user deploys it."""

from typing import Any

import numpy as np
import torch

from toolkit.errors import InputError
from toolkit.models.acting import Acting
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.distribution import draw_noise
from toolkit.spaces import MASK, Arrays, Leaf


class Policy:
    """Takes one raw observation and gives one legal action. Get one from `toolkit.load_policy`."""

    def __init__(self, model: ActorCritic, seed: int | None = None) -> None:
        self._model = model
        self._generator = np.random.default_rng(seed)
        self.observation_space = model.spaces.observation_space
        self.action_space = model.spaces.action_space
        private = model.spaces.leaves_under(model.architecture.critic_keys, "--critic-keys")
        self._actor_leaves = [leaf for leaf in model.spaces.leaves if leaf not in private]
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._acting = Acting(self._model, envs=1)

    def act(self, observation: Any, mask: Any = None, sample: bool = False) -> Any:
        """The most likely action, or a sampled one. `mask` is true for each discrete action allowed."""
        spaces = self._model.spaces
        noise = np.zeros((1, spaces.output_width), np.float32)
        if sample:
            noise = self._acting.scale_noise(draw_noise(spaces, self._generator, 1))
        if mask is None and spaces.masked and spaces.mask_in_observation:
            mask = observation[MASK]
        if mask is not None:
            allowed = spaces.mask_row(mask)
            if not spaces.allows_an_action(allowed):
                raise InputError("The mask allows no action: for each choice, one must be true.")
            noise[0, : len(allowed)][~allowed] = -np.inf
        inputs = self._batch_of_one(observation, self._actor_leaves)
        return spaces.env_actions(self._acting.act(inputs, noise)["action"])[0]

    def value(self, observation: Any) -> float:
        """The critic's estimate of the discounted return, in the env's own reward units.

        It does not move a recurrent policy's state, so call it before `act` on the same observation.
        """
        if not self._model.architecture.critic:
            raise InputError("This policy was trained with no critic, so it has no value.")
        inputs = self._batch_of_one(observation, self._model.spaces.leaves) | {
            "core_state": self._acting.state
        }
        with torch.inference_mode():
            _, value = self._model(self._acting.tensors(inputs))
            return self._model.unscale_value(value).item()

    def _batch_of_one(self, observation: Any, leaves: list[Leaf]) -> Arrays:
        spaces = self._model.spaces
        spaces.check_observation(observation, leaves)
        arrays = spaces.empty_observations(1)
        for leaf in leaves:
            arrays[leaf.key][0] = leaf.pick(observation)
        return arrays
