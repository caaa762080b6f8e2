"""Modules for `agent.exploring`, which change a policy's actions in training.

TorchRL's keep their state in specs, which cannot be traced, and add noise in units that ignore the bounds.
"""

import math

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from toolkit.models.networks.perceptron import WithinBounds
from toolkit.spaces import MASK, Spaces


class EpsilonGreedy(TensorDictModuleBase):
    """With the chance `epsilon`, a buffer to change in place, takes any legal action instead."""

    epsilon: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.in_keys, self.out_keys, self._options = ["action"], ["action"], spaces.options
        self.register_buffer("epsilon", torch.ones(()))

    def forward(self, data: TensorDict) -> TensorDict:
        action = data.get("action")
        draws = torch.rand((*action.shape, 1 + self._options), device=action.device)
        scores = draws[..., 1:] + data.get(MASK, 0)
        return data.set("action", torch.where(draws[..., 0] < self.epsilon, scores.argmax(-1), action))


class LastingNoise(TensorDictModuleBase):
    """Gaussian noise that keeps 1 - 1 / `steps` of itself from one step to the next, within an episode.

    With a `scale`, it is added to the action, as that share of half the action's range. Without, it takes the
    place of a `TanhNormal`'s own draw from `loc` and `scale`, so each action still has that distribution.
    """

    def __init__(self, spaces: Spaces, steps: float, scale: float | None = None) -> None:
        super().__init__()
        self.in_keys = ["is_init", *(["loc", "scale"] if scale is None else ["action"])]
        self.out_keys = ["action", *[("next", "noise")] * (steps > 1)]
        self.bounds, self._kept, self._scale = WithinBounds(spaces), 1 - 1 / steps, scale

    def forward(self, data: TensorDict) -> TensorDict:
        action, bounds = data.get("action"), self.bounds
        noise = torch.randn_like(action)
        if self._kept:
            lasting = self._kept * data.get("noise", 0) + math.sqrt(1 - self._kept**2) * noise
            data.set(("next", "noise"), noise := torch.where(data.get("is_init"), noise, lasting))
        if self._scale is None:
            return data.set("action", bounds(data.get("loc") + data.get("scale") * noise))
        noisy = action + self._scale * bounds.reach * noise
        return data.set("action", noisy.clamp(bounds.middle - bounds.reach, bounds.middle + bounds.reach))
