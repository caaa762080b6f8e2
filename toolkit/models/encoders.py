"""From raw observation leaves to one feature vector."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from toolkit.models.normalizer import RunningMoments
from toolkit.spaces import Leaf, choice_counts


class Encoder(nn.Module):
    """Joins vectors (standardised, if asked) and one-hot discrete values."""

    def __init__(self, leaves: Sequence[Leaf], normalize: bool) -> None:
        super().__init__()
        self._vectors = [(x.key, x.shape) for x in leaves if x.kind != "discrete"]
        self._discrete = [x for x in leaves if x.kind == "discrete"]
        vector_width = sum(math.prod(shape) for _, shape in self._vectors)
        self.moments = RunningMoments(vector_width) if normalize and vector_width else None
        self.width = vector_width + sum(sum(choice_counts(x.space)) for x in self._discrete)

    def vectors(self, observations: Mapping[str, Tensor]) -> Tensor:
        return _join([_flatten(observations[key], len(shape)).float() for key, shape in self._vectors])

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        parts = []
        if self._vectors:
            vectors, moments = self.vectors(observations), self.moments
            parts.append(vectors if moments is None else moments(vectors))
        for leaf in self._discrete:
            value = observations[leaf.key]
            first = int(leaf.space.start)
            options = torch.arange(first, first + int(leaf.space.n), device=value.device)
            parts.append((value.unsqueeze(-1) == options).float())
        return _join(parts)


def _flatten(values: Tensor, dimensions: int) -> Tensor:
    return values.flatten(-dimensions) if dimensions else values.unsqueeze(-1)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
