"""From raw observation leaves to one feature vector."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from toolkit.models.normalizer import RunningMoments
from toolkit.spaces import Leaf, choice_counts

# (filters, kernel, stride) for images whose shorter side is at least the first number.
_STACKS = [
    (64, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
    (32, [(16, 4, 4), (32, 4, 2)]),
    (16, [(16, 4, 2), (32, 4, 2)]),
    (3, [(16, 2, 1), (32, 2, 1)]),
    (1, [(16, 1, 1)]),
]


class Encoder(nn.Module):
    """Joins vectors (standardised, if asked), one-hot discrete values and the features of images."""

    def __init__(self, leaves: Sequence[Leaf], normalize: bool) -> None:
        super().__init__()
        self._vectors = [(x.key, x.shape) for x in leaves if x.kind == "vector"]
        self._discrete = [x for x in leaves if x.kind == "discrete"]
        vector_width = sum(math.prod(shape) for _, shape in self._vectors)
        self.moments = RunningMoments(vector_width) if normalize and vector_width else None
        self._images = [x.key for x in leaves if x.kind == "image"]
        convolutions = [Convolutions(x.shape) for x in leaves if x.kind == "image"]
        self.convolutions = nn.ModuleList(convolutions)
        self.width = vector_width + sum(sum(choice_counts(x.space)) for x in self._discrete)
        self.width += sum(stack.width for stack in convolutions)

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
        if self._images:
            parts += [
                stack(observations[key]) for key, stack in zip(self._images, self.convolutions, strict=True)
            ]
        return _join(parts)


class Convolutions(nn.Module):
    """Features of uint8 images, channels first or last. They become floats only here."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._channels_last = shape[2] < shape[0]
        channels, height, width = (shape[2], *shape[:2]) if self._channels_last else shape
        self.layers = nn.Sequential()
        for filters, kernel, stride in next(stack for side, stack in _STACKS if min(height, width) >= side):
            layer = nn.Conv2d(channels, filters, kernel, stride)
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
            self.layers.extend([layer, nn.ReLU()])
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.width = channels * height * width

    def forward(self, images: Tensor) -> Tensor:
        flat = images.flatten(0, -4)
        flat = flat.permute(0, 3, 1, 2) if self._channels_last else flat
        return self.layers(flat.float() / 255).reshape(*images.shape[:-3], self.width)


def _flatten(values: Tensor, dimensions: int) -> Tensor:
    return values.flatten(-dimensions) if dimensions else values.unsqueeze(-1)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
