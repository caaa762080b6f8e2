"""Whole versions of a model's weights, in shared memory."""

import torch
from torch import nn


class WeightVersions:
    """Holds the last `slots` versions, normalisers included. Version `v` lives in slot `v % slots`.

    TorchRL's weight sync hands a worker the newest weights whenever they arrive. Asking for a version by
    number bounds the lag, and makes an asynchronous run repeatable.
    """

    def __init__(self, model: nn.Module, slots: int) -> None:
        self._slots = slots
        self._shared = {
            dtype: torch.zeros(slots, sum(map(torch.numel, tensors)), dtype=dtype).share_memory_()
            for dtype, tensors in _by_dtype(model).items()
        }

    @torch.no_grad()
    def write(self, model: nn.Module, version: int) -> None:
        for dtype, tensors in _by_dtype(model).items():
            self._shared[dtype][version % self._slots] = torch.cat([tensor.flatten() for tensor in tensors])

    @torch.no_grad()
    def read(self, model: nn.Module, version: int) -> None:
        for dtype, targets in _by_dtype(model).items():
            pieces = self._shared[dtype][version % self._slots].split([target.numel() for target in targets])
            for target, piece in zip(targets, pieces, strict=True):
                target.copy_(piece.view_as(target))


def _by_dtype(model: nn.Module) -> dict[torch.dtype, list[torch.Tensor]]:
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in model.state_dict(keep_vars=True).values():
        groups.setdefault(tensor.dtype, []).append(tensor)
    return groups
