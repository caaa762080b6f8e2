"""A trained model as a user deploys it."""

from typing import Any

import numpy as np
import torch

from toolkit.errors import InputError
from toolkit.models.agent import Agent
from toolkit.models.deployed import Normalizers, normalized
from toolkit.spaces import MASK, Arrays, Leaf


class Policy:
    """Takes one raw observation and gives one legal action. Get one from `toolkit.load_policy`."""

    def __init__(self, model: Agent, seed: int | None = None) -> None:
        self._agent, self._actor = model, model.acting(1)
        self._generator = np.random.default_rng(seed)
        self._normalizers: Normalizers = {}
        self.observation_space = model.spaces.observation_space
        self.action_space = model.spaces.action_space
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._actor.state, self._is_init = np.zeros_like(self._actor.state), True

    def act(self, observation: Any, mask: Any = None, sample: bool = False) -> Any:
        """The most likely action, or a sampled one. `mask` is true for each discrete action allowed."""
        spaces, inputs = self._agent.spaces, self._batch_of_one(observation, self._agent.actor_leaves)
        if mask is None and spaces.masked and spaces.mask_in_observation:
            mask = observation[MASK]
        if mask is not None:
            inputs[MASK] = spaces.mask_row(mask)[None]
            if not spaces.allows_an_action(inputs[MASK][0]):
                raise InputError("The mask allows no action: for each choice, one must be true.")
        noise = self._actor.draw([self._generator], 1)[0] if sample else None
        rows, self._is_init = self._actor.act(inputs, noise, np.array([self._is_init]))["action"], False
        return spaces.env_actions(rows)[0]

    def value(self, observation: Any) -> float:
        """The critic's estimate of the discounted return, in the env's own reward units.

        It does not move a recurrent policy's state, so call it before `act` on the same observation.
        """
        inputs = self._batch_of_one(observation, self._agent.spaces.leaves) | {
            "core_state": self._actor.state
        }
        with torch.no_grad():
            value = self._agent.value(
                {k: torch.tensor(a, device=self._agent.device) for k, a in inputs.items()}
            )
        if value is None:
            raise InputError("This policy was trained with no critic of its own, so it has no value.")
        return value.item()

    def _batch_of_one(self, observation: Any, leaves: list[Leaf]) -> Arrays:
        spaces = self._agent.spaces
        spaces.check_observation(observation, leaves)
        arrays = spaces.empty_observations(1)
        for leaf in leaves:
            arrays[leaf.key][0] = leaf.pick(observation)
        return normalized_arrays(arrays, self._normalizers)


def normalized_arrays(arrays: Arrays, normalizers: Normalizers) -> Arrays:
    tensors = {key: torch.from_numpy(arrays[key]) for key in normalizers if key in arrays}
    return arrays | {key: tensor.numpy() for key, tensor in normalized(tensors, normalizers).items()}
