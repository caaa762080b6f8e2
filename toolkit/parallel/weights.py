"""Whole versions of a model's weights, in shared memory."""

import torch
from torch import nn


class WeightVersions:
    """Holds the last `slots` versions, normalisers included. Version `v` lives in slot `v % slots`.

    TorchRL's weight sync hands a worker the newest weights whenever they arrive. Asking for a version by
    number bounds the lag, and makes an asynchronous run repeatable.
    """

    def __init__(self, model: nn.Module, slots: int) -> None:
        tensors = model.state_dict().values()
        self._slots = slots
        self._shared = {}
        for dtype in {tensor.dtype for tensor in tensors}:
            size = sum(tensor.numel() for tensor in tensors if tensor.dtype == dtype)
            self._shared[dtype] = torch.zeros(slots, size, dtype=dtype).share_memory_()

    def write(self, model: nn.Module, version: int) -> None:
        tensors = model.state_dict().values()
        for dtype, shared in self._shared.items():
            shared[version % self._slots] = torch.cat([t.flatten() for t in tensors if t.dtype == dtype])

    def read(self, model: nn.Module, version: int) -> None:
        tensors = model.state_dict().values()
        for dtype, shared in self._shared.items():
            targets = [tensor for tensor in tensors if tensor.dtype == dtype]
            pieces = shared[version % self._slots].split([target.numel() for target in targets])
            for target, piece in zip(targets, pieces, strict=True):
                target.copy_(piece.view_as(target))
