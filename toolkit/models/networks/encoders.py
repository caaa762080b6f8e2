"""From raw observation leaves to one feature vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.spaces import Leaf, choice_counts
from toolkit.spaces.layout import has_channels_last

# (filters, kernel, stride) for images whose shorter side is at least the first number.
_STACKS = [
    (64, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
    (32, [(16, 4, 4), (32, 4, 2)]),
    (16, [(16, 4, 2), (32, 4, 2)]),
    (3, [(16, 2, 1), (32, 2, 1)]),
    (1, [(16, 1, 1)]),
]


class Encoder(nn.Module):
    """Joins vectors, one-hot discrete values and the features of images."""

    def __init__(self, leaves: Sequence[Leaf], scale_images: bool = True) -> None:
        super().__init__()
        by_kind = {kind: [x for x in leaves if x.kind == kind] for kind in ("discrete", "image")}
        flat = [x for x in leaves if x.kind == "features"] + [x for x in leaves if x.kind == "vector"]
        self._flat = [(leaf.key, len(leaf.shape)) for leaf in flat]
        self._discrete = [(leaf.key, len(leaf.shape)) for leaf in by_kind["discrete"]]
        self._images = [leaf.key for leaf in by_kind["image"]]
        self.one_hots = nn.ModuleList(OneHot(leaf.space) for leaf in by_kind["discrete"])
        convolutions = [Convolutions(leaf, scale_images) for leaf in by_kind["image"]]
        self.convolutions = nn.ModuleList(convolutions)
        self.width = sum(math.prod(leaf.shape) for leaf in flat)
        self.width += sum(sum(choice_counts(leaf.space)) for leaf in by_kind["discrete"])
        self.width += sum(stack.width for stack in convolutions)

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        parts = [_flatten(observations[key], dimensions).float() for key, dimensions in self._flat]
        for (key, dimensions), one_hot in zip(self._discrete, self.one_hots, strict=True):
            parts.append(one_hot(_flatten(observations[key], dimensions)))
        for key, stack in zip(self._images, self.convolutions, strict=True):
            parts.append(stack(observations[key]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class OneHot(nn.Module):
    """A row of discrete values as their one-hot codes, side by side."""

    column: Tensor
    option: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts, starts = choice_counts(space), np.ravel(space.start)
        options = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
        self.register_buffer(
            "column", torch.tensor(np.repeat(np.arange(len(counts)), counts)), persistent=False
        )
        self.register_buffer("option", torch.tensor(options), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values.index_select(-1, self.column) == self.option).float()


class Pixels(nn.Module):
    """From uint8 images (grey, channels first or last, or a stack) to planes of floats from 0 to 1."""

    low: Tensor | None
    span: Tensor

    def __init__(self, leaf: Leaf, by_bounds: bool) -> None:
        super().__init__()
        self.image_shape, space = leaf.shape, leaf.space
        self._channels_last = has_channels_last(leaf.shape)
        height, width = leaf.shape[-3:-1] if self._channels_last else leaf.shape[-2:]
        self.plane_shape = (math.prod(leaf.shape) // (height * width), height, width)
        self.register_buffer("low", None)
        if by_bounds and (space.low.any() or (space.high != 255).any()):
            low, high = (self.to_planes(torch.tensor(side)).float() for side in (space.low, space.high))
            self.register_buffer("low", low, persistent=False)
            self.register_buffer("span", (high - low).clamp_min(1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        planes = self.to_planes(images).to(torch.float32, copy=True)
        return planes.div_(255) if self.low is None else (planes - self.low) / self.span

    def to_planes(self, images: Tensor) -> Tensor:
        planes = (images.movedim(-1, -3) if self._channels_last else images).reshape(-1, *self.plane_shape)
        return planes.contiguous(memory_format=torch.channels_last)  # convolutions are faster so

    def from_planes(self, planes: Tensor, shape: Sequence[int]) -> Tensor:
        """A view, so that `to_planes` then has nothing to copy."""
        if not self._channels_last:
            return planes.reshape(*shape)
        *leading, height, width, channels = shape
        return planes.reshape(*leading, channels, height, width).movedim(-3, -1)


class Convolutions(nn.Module):
    """Features of images, from layers that are chosen by their size."""

    def __init__(self, leaf: Leaf, by_bounds: bool) -> None:
        super().__init__()
        self.pixels, self._is_standardized = Pixels(leaf, by_bounds), leaf.is_standardized
        channels, height, width = self.pixels.plane_shape
        self.layers = nn.Sequential()
        for filters, kernel, stride in next(stack for side, stack in _STACKS if min(height, width) >= side):
            layer = nn.Conv2d(channels, filters, kernel, stride)
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
            self.layers.extend([layer, nn.ReLU()])
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.width = channels * height * width

    def forward(self, images: Tensor) -> Tensor:
        planes = self.pixels.to_planes(images) if self._is_standardized else self.pixels(images)
        return self.layers(planes).reshape(*images.shape[: -len(self.pixels.image_shape)], self.width)


def _flatten(values: Tensor, dimensions: int) -> Tensor:
    return values.flatten(-dimensions) if dimensions else values.unsqueeze(-1)
