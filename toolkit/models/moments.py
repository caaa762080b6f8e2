"""Running means and variances."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from toolkit.models.networks.encoders import Pixels

CLIP = 10.0
LARGEST_VALUE = 5.0
_LEAST_SHARE, _LEAST_VARIANCE = 1e-5, 1e-30  # a spread under that share of the mean is mostly rounding
_ROUNDING = 1e-6  # of the mean: a few steps of float32
_PIXEL_EPSILON = 1e-8
_MOST_GAIN = 32.0  # with more, whatever passes a pixel that seldom changes would be clipped to one shade
_IMAGES_AT_ONCE = 32  # in float64, which then stay in the cache


class RunningMoments(nn.Module):
    """The mean and variance of every row seen so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, *shape: int, epsilon: float | None = None) -> None:
        super().__init__()
        self._shape, self._epsilon, width = shape, epsilon, math.prod(shape)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(width, dtype=torch.float64))
        # Derived from the above once per batch, not at every step.
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        shift, scale = self.shift, self.scale
        if len(self._shape) != 1:
            shift, scale = shift.view(self._shape), scale.view(self._shape)
        return ((values - shift) * scale).clamp(-CLIP, CLIP)

    def sums(self, rows: Tensor) -> Tensor:
        """What `add` needs to know of `rows`. Sums from processes with the same statistics can be added."""
        offsets = rows.reshape(-1, len(self.mean)).double() - self.mean
        return torch.cat([offsets.sum(0), offsets.square().sum(0), offsets.new_full((1,), len(offsets))])

    def add(self, sums: Tensor) -> None:
        linear, squared = sums[:-1].chunk(2)
        count = self.count + sums[-1]
        moved = linear / count
        variance = ((self.variance * self.count + squared) / count - moved.square()).clamp_min(0)
        has_rows = sums[-1] > 0  # not as an `if`, which would wait for a card
        self.variance.copy_(variance.where(has_rows, self.variance))
        self.mean.add_(moved.where(has_rows, 0))
        self.count.copy_(count)
        self.shift.copy_(self.mean)
        self._set_scale()

    def _set_scale(self) -> None:
        least = self._epsilon or (_LEAST_SHARE * self.mean).square() + _LEAST_VARIANCE
        self.scale.copy_((self.variance + least).rsqrt())


class VectorMoments(RunningMoments):
    """A number that has never changed reads as 0 whatever it is, because no weight has been trained on it."""

    def _set_scale(self) -> None:
        super()._set_scale()
        if self._epsilon is None:
            self.scale.mul_(self.variance > (_ROUNDING * self.mean).square())


class BoundedReturns(RunningMoments):
    """Its scale also keeps each return so far within `LARGEST_VALUE`, even if rewards are rare or flat."""

    largest: Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("largest", torch.zeros(1, dtype=torch.float64))

    def cover(self, size: float) -> None:
        self.largest.clamp_(min=size)
        self._set_scale()

    def _set_scale(self) -> None:
        spread = torch.maximum(self.variance.sqrt(), self.largest / LARGEST_VALUE)
        self.scale.copy_(1 / spread.where(self.largest > 0, 1))


class PixelMoments(RunningMoments):
    """The same for each pixel of uint8 images, which it gives back as floats of the same shape."""

    def __init__(self, pixels: Pixels) -> None:
        channels, height, width = pixels.plane_shape
        super().__init__(height, width, channels, epsilon=_PIXEL_EPSILON)
        self.pixels = pixels

    def forward(self, values: Tensor) -> Tensor:
        shift = self.shift.view(self._shape).movedim(-1, 0)
        scale = self.scale.view(self._shape).movedim(-1, 0).clamp(max=_MOST_GAIN)
        # In place, because new memory of this size costs more than the arithmetic.
        planes = self.pixels(values).sub_(shift).mul_(scale).clamp_(-CLIP, CLIP)
        return self.pixels.from_planes(planes, values.shape)

    def sums(self, rows: Tensor) -> Tensor:
        parts = rows.reshape(-1, *self.pixels.image_shape).split(_IMAGES_AT_ONCE)
        return cast(
            Tensor, sum(RunningMoments.sums(self, self.pixels(part).movedim(1, -1)) for part in parts)
        )
