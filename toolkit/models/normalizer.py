"""Running statistics that live in the model, so workers and checkpoints get them with the weights."""

import torch
from torch import Tensor, nn

CLIP = 10.0
_EPSILON = 1e-8


class RunningMoments(nn.Module):
    """The mean and variance of every row seen so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(width, dtype=torch.float64))
        # Derived from the above once per batch, not at every step.
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.shift) * self.scale).clamp(-CLIP, CLIP)

    def sums(self, rows: Tensor) -> Tensor:
        """What `add` needs to know of `rows`. Sums from processes with the same statistics can be added."""
        offsets = rows.double() - self.mean
        return torch.cat([offsets.sum(0), offsets.square().sum(0), offsets.new_full((1,), len(rows))])

    def add(self, sums: Tensor) -> None:
        linear, squared = sums[:-1].chunk(2)
        count = self.count + sums[-1]
        moved = linear / count
        self.variance.copy_(((self.variance * self.count + squared) / count - moved.square()).clamp_min(0))
        self.mean.add_(moved)
        self.count.copy_(count)
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + _EPSILON).rsqrt())
