"""The distribution over one action row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.spaces import Spaces

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class ActionDistribution(torch.distributions.Distribution):
    """Independent categorical choices, then independent Gaussians.

    Torch's own classes branch on their values, which stops tracing, and cost more to build than a small
    network costs to run. Sampling here also ignores TorchRL's process-wide exploration type, which every
    loss turns to greedy while it runs.
    """

    def __init__(self, spaces: Spaces, outputs: Tensor, log_std: Tensor | None) -> None:
        super().__init__(outputs.shape[:-1], torch.Size([spaces.action_width]), validate_args=False)
        self._spaces, self._outputs, self._log_std = spaces, outputs, log_std
        *logits, self._mean = outputs.split([*spaces.choices, spaces.continuous], -1)
        self._log_probs = [part.log_softmax(-1) for part in logits]

    def log_prob(self, value: Tensor) -> Tensor:
        terms = [part.gather(-1, value[..., i : i + 1].long()) for i, part in enumerate(self._log_probs)]
        if self._log_std is not None:
            distance = (value[..., len(terms) :] - self._mean) * (-self._log_std).exp()
            terms.append(-0.5 * distance.square() - self._log_std - _LOG_SQRT_2PI)
        return torch.cat(terms, -1).sum(-1)

    def entropy(self) -> Tensor:
        terms = [-(part.exp() * part) for part in self._log_probs]
        if self._log_std is not None:
            terms.append((self._log_std + 0.5 + _LOG_SQRT_2PI).expand_as(self._mean))
        return torch.cat(terms, -1).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        outputs = self._outputs.detach().expand(*sample_shape, *self._outputs.shape)
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        noise = draw_noise(self._spaces, generator, *outputs.shape[:-1])
        if self._log_std is not None:
            noise[..., -self._spaces.continuous :] *= self._log_std.exp().numpy(force=True)
        return torch.as_tensor(choose(self._spaces, outputs.cpu().numpy() + noise), device=outputs.device)


def draw_noise(spaces: Spaces, generator: np.random.Generator, *batch: int) -> np.ndarray:
    """Noise to add to a network's outputs: Gumbel for logits, so that their argmax is a sample."""
    gumbel = generator.gumbel(size=(*batch, sum(spaces.choices)))
    normal = generator.standard_normal((*batch, spaces.continuous))
    return np.concatenate([gumbel, normal], -1, dtype=np.float32)


def choose(spaces: Spaces, outputs: np.ndarray) -> np.ndarray:
    """The most likely action rows for a network's outputs."""
    actions = np.empty((*outputs.shape[:-1], spaces.action_width), spaces.action_dtype)
    start = 0
    for column, count in enumerate(spaces.choices):
        actions[..., column] = outputs[..., start : start + count].argmax(-1)
        start += count
    if spaces.continuous:
        actions[..., len(spaces.choices) :] = outputs[..., start:]
    return actions
