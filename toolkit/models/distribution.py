"""The distribution over one action row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.spaces import Spaces

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

FORBIDDEN = -1e9  # a masked action's logit; finite, so that the entropy stays so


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

    def packed(self) -> Tensor:
        """All the parameters, as one row for each step."""
        if self._log_std is None:
            return self._outputs
        return torch.cat([self._outputs, self._log_std.expand_as(self._mean)], -1)

    @classmethod
    def unpacked(cls, spaces: Spaces, rows: Tensor) -> "ActionDistribution":
        outputs, log_std = rows.split([spaces.output_width, spaces.continuous], -1)
        return cls(spaces, outputs, log_std if spaces.continuous else None)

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


@torch.distributions.register_kl(ActionDistribution, ActionDistribution)
def _divergence(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    terms = [own.exp() * (own - other) for own, other in zip(p._log_probs, q._log_probs, strict=True)]
    if p._log_std is not None and q._log_std is not None:
        spread = (2 * p._log_std).exp() + (p._mean - q._mean).square()
        terms.append(q._log_std - p._log_std + 0.5 * spread * (-2 * q._log_std).exp() - 0.5)
    return torch.cat(terms, -1).sum(-1)


def draw_noise(spaces: Spaces, generator: np.random.Generator, *batch: int) -> np.ndarray:
    """Noise to add to a network's outputs: Gumbel for logits, so that their argmax is a sample."""
    gumbel = generator.gumbel(size=(*batch, sum(spaces.choices)))
    normal = generator.standard_normal((*batch, spaces.continuous))
    return np.concatenate([gumbel, normal], -1, dtype=np.float32)


def draw_noise_tensors(
    spaces: Spaces, generator: torch.Generator, device: torch.device, std: Tensor | None, *batch: int
) -> Tensor:
    """The same on `device`, with the Gaussian part scaled by `std`."""
    options: dict[str, Any] = {"device": device, "generator": generator}
    uniform = torch.rand(*batch, sum(spaces.choices), **options).clamp_min(1e-20)
    gumbel = -(-uniform.log()).log()
    normal = torch.randn(*batch, spaces.continuous, **options)
    return torch.cat([gumbel, normal if std is None else normal * std], -1)


def choose(spaces: Spaces, outputs: np.ndarray) -> np.ndarray:
    """The most likely action rows for a network's outputs."""
    if len(spaces.choices) == 1 and not spaces.continuous:
        return outputs.argmax(-1, keepdims=True)
    actions = np.empty((*outputs.shape[:-1], spaces.action_width), spaces.action_dtype)
    start = 0
    for column, count in enumerate(spaces.choices):
        actions[..., column] = outputs[..., start : start + count].argmax(-1)
        start += count
    if spaces.continuous:
        actions[..., len(spaces.choices) :] = outputs[..., start:]
    return actions


def choose_tensors(spaces: Spaces, outputs: Tensor) -> Tensor:
    *logits, means = outputs.split([*spaces.choices, spaces.continuous], -1)
    choices = [part.argmax(-1, keepdim=True) for part in logits]
    return torch.cat([*(choice.float() for choice in choices), means] if spaces.continuous else choices, -1)


def chances(spaces: Spaces, outputs: Tensor, mask: Tensor | None) -> Tensor:
    """The probabilities for the logits at the start of `outputs`."""
    logits = outputs[..., : sum(spaces.choices)]
    logits = logits if mask is None else logits.masked_fill(~mask, FORBIDDEN)
    return torch.cat([part.softmax(-1) for part in logits.split(spaces.choices, -1)], -1)


def uniform_actions(
    spaces: Spaces, generator: np.random.Generator, count: int, masks: np.ndarray | None
) -> np.ndarray:
    """Action rows that are uniform over the legal ones. An unbounded value is standard normal."""
    noise, (low, high) = draw_noise(spaces, generator, count), spaces.limits
    if masks is not None:
        noise[:, : sum(spaces.choices)][~masks] = -np.inf
    values, bounded = noise[:, sum(spaces.choices) :], np.isfinite([low, high]).all(0)
    values[:, bounded] = generator.uniform(low[bounded], high[bounded], (count, bounded.sum()))
    return choose(spaces, noise)
