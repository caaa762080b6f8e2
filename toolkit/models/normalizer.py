"""Running statistics that live in the model, so workers and checkpoints get them with the weights."""

import math
from typing import Any, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from toolkit.graphs.gpu import upload
from toolkit.spaces import Spaces
from toolkit.spaces.layout import ACHIEVED, DESIRED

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
        variance = ((self.variance * self.count + squared) / count - moved.square()).clamp_min(0)
        has_rows = sums[-1] > 0  # not as an `if`, which would wait for a card
        self.variance.copy_(variance.where(has_rows, self.variance))
        self.mean.add_(moved.where(has_rows, 0))
        self.count.copy_(count)
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + _EPSILON).rsqrt())


class Standardizer(nn.Module):
    """`RunningMoments` for each vector in an observation, in front of networks that cannot share them."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        pairs = zip(spaces.keys, spaces.leaves, strict=True)
        self._shapes = {key: leaf.shape for key, leaf in pairs if leaf.kind == "vector"}
        self.moments = nn.ModuleList(RunningMoments(math.prod(shape)) for shape in self._shapes.values())
        self._indices = {key: index for index, key in enumerate(self._shapes)}
        if self._shapes.get(DESIRED, 0) == self._shapes.get(ACHIEVED):  # hindsight puts one for the other
            self._indices[DESIRED] = self._indices[ACHIEVED]

    def forward(self, key: Any, values: Tensor) -> Tensor:
        if key not in self._shapes:
            return values
        return self._of(key)(self._rows(key, values)).reshape(values.shape)

    def sums(self, batch: TensorDict) -> list[Tensor]:
        played = batch.get(("collector", "mask"), None)
        columns = {key: batch[key] if played is None else batch[key][played] for key in self._shapes}
        if columns:  # an off-policy batch stays on the host
            columns = upload(columns, next(self.buffers()).device, pin_memory=False)
        return [self._of(key).sums(self._rows(key, column)) for key, column in columns.items()]

    def add(self, sums: list[Tensor]) -> None:
        totals: dict[RunningMoments, Any] = {}
        for key, own in zip(self._shapes, sums, strict=True):
            totals[self._of(key)] = totals.get(self._of(key), 0) + own
        for moments, total in totals.items():
            moments.add(total)

    def _of(self, key: Any) -> RunningMoments:
        return cast(RunningMoments, self.moments[self._indices[key]])

    def _rows(self, key: Any, values: Tensor) -> Tensor:
        return values.reshape(-1, math.prod(self._shapes[key]))
