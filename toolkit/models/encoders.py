"""From raw observation leaves to one feature vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.models.normalizer import CLIP, RunningMoments
from toolkit.spaces import Leaf, choice_counts

# (filters, kernel, stride) for images whose shorter side is at least the first number.
_STACKS = [
    (64, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
    (32, [(16, 4, 4), (32, 4, 2)]),
    (16, [(16, 4, 2), (32, 4, 2)]),
    (3, [(16, 2, 1), (32, 2, 1)]),
    (1, [(16, 1, 1)]),
]
_MOST_GAIN = 32.0  # with more, whatever passes a pixel that seldom changes would be clipped to one shade
_IMAGES_AT_ONCE = 32  # in float64, which then stay in the cache


class Encoder(nn.Module):
    """Joins vectors (standardised, if asked), one-hot discrete values and the features of images."""

    def __init__(
        self,
        leaves: Sequence[Leaf],
        normalize: bool,
        scale_images: bool = True,
        normalize_images: bool = False,
    ) -> None:
        super().__init__()
        self._vectors = [(x.key, x.shape) for x in leaves if x.kind == "vector"]
        self._discrete = [(x.key, len(x.shape)) for x in leaves if x.kind == "discrete"]
        self.one_hots = nn.ModuleList(OneHot(x.space) for x in leaves if x.kind == "discrete")
        vector_width = sum(math.prod(shape) for _, shape in self._vectors)
        self.moments = RunningMoments(vector_width) if normalize and vector_width else None
        self._ready = [x.key for x in leaves if x.kind == "features"]
        self._images = [x.key for x in leaves if x.kind == "image"]
        convolutions = [
            Convolutions(x.shape, x.space if scale_images else None, normalize_images)
            for x in leaves
            if x.kind == "image"
        ]
        self.convolutions = nn.ModuleList(convolutions)
        self.width = vector_width + sum(sum(choice_counts(x.space)) for x in leaves if x.kind == "discrete")
        self.width += sum(stack.width for stack in convolutions)
        self.width += sum(x.shape[0] for x in leaves if x.kind == "features")

    def vectors(self, observations: Mapping[str, Tensor]) -> Tensor:
        return _join([_flatten(observations[key], len(shape)).float() for key, shape in self._vectors])

    def normalizers(self) -> list[RunningMoments]:
        found = [self.moments, *(cast(Convolutions, stack).moments for stack in self.convolutions)]
        return [moments for moments in found if moments is not None]

    def statistics(self, batch: Mapping[str, Tensor], played: Tensor | None) -> list[Tensor]:
        """The sums for each of `normalizers`, over the steps that were `played`."""
        sums = []
        if self.moments is not None:
            rows = self.vectors(batch)
            sums.append(self.moments.sums(rows.flatten(0, -2) if played is None else rows[played]))
        for key, stack in zip(self._images, cast(list[Convolutions], self.convolutions), strict=True):
            if stack.moments is not None:
                images = batch[key] if played is None else batch[key][played]
                sums.append(stack.sums(images, stack.moments))
        return sums

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        parts = [observations[key] for key in self._ready]
        if self._vectors:
            vectors, moments = self.vectors(observations), self.moments
            parts.append(vectors if moments is None else moments(vectors))
        if self._discrete:
            pairs = zip(self._discrete, self.one_hots, strict=True)
            parts += [
                one_hot(_flatten(observations[key], dimensions)) for (key, dimensions), one_hot in pairs
            ]
        if self._images:
            parts += [
                stack(observations[key]) for key, stack in zip(self._images, self.convolutions, strict=True)
            ]
        return _join(parts)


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


class Convolutions(nn.Module):
    """Features of uint8 images: grey, channels first or last, or a stack. They become floats only here."""

    low: Tensor | None
    span: Tensor

    def __init__(self, shape: tuple[int, ...], bounds: Any = None, normalize: bool = False) -> None:
        super().__init__()
        self._dimensions = len(shape)
        self._channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        height, width = shape[-3:-1] if self._channels_last else shape[-2:]
        channels = math.prod(shape) // (height * width)
        self._shape = (channels, height, width)
        self.register_buffer("low", None)
        if bounds is not None and (bounds.low.any() or (bounds.high != 255).any()):
            low, high = (self._planes(torch.tensor(side)).float() for side in (bounds.low, bounds.high))
            self.register_buffer("low", low, persistent=False)
            self.register_buffer("span", (high - low).clamp_min(1), persistent=False)
        self.moments = RunningMoments(channels * height * width) if normalize else None
        self.layers = nn.Sequential()
        for filters, kernel, stride in next(stack for side, stack in _STACKS if min(height, width) >= side):
            layer = nn.Conv2d(channels, filters, kernel, stride)
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
            self.layers.extend([layer, nn.ReLU()])
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.width = channels * height * width

    def forward(self, images: Tensor) -> Tensor:
        scaled = self._scaled(images)
        if self.moments is not None:
            # In place, because new memory of this size costs more than the arithmetic.
            channels, *sides = self._shape
            shift, scale = (
                x.view(*sides, channels).movedim(-1, 0) for x in (self.moments.shift, self.moments.scale)
            )
            scaled = scaled.sub_(shift).mul_(scale.clamp(max=_MOST_GAIN)).clamp_(-CLIP, CLIP)
        return self.layers(scaled).reshape(*images.shape[: -self._dimensions], self.width)

    def sums(self, images: Tensor, moments: RunningMoments) -> Tensor:
        parts = images.reshape(-1, *images.shape[-self._dimensions :]).split(_IMAGES_AT_ONCE)
        return cast(Tensor, sum(moments.sums(self._scaled(part).movedim(1, -1).flatten(1)) for part in parts))

    def _scaled(self, images: Tensor) -> Tensor:
        flat = self._planes(images).to(torch.float32, copy=True)
        return flat.div_(255) if self.low is None else (flat - self.low) / self.span

    def _planes(self, images: Tensor) -> Tensor:
        flat = (images.movedim(-1, -3) if self._channels_last else images).reshape(-1, *self._shape)
        return flat.contiguous(memory_format=torch.channels_last)  # convolutions are faster so


def _flatten(values: Tensor, dimensions: int) -> Tensor:
    return values.flatten(-dimensions) if dimensions else values.unsqueeze(-1)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
