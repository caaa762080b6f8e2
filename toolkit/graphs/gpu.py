"""Moving data to and from a card, in as few copies as can be."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes; Inductor's kernels assume it
_MOST_PACKED = 2**20  # bytes; past this, a copy of its own costs less than joining it to others


class GpuOptions(NamedTuple):
    """How acting may be sped up."""

    pin_memory: bool = False
    cuda_graphs: bool = False
    compiles: bool = False
    may_leave_card: bool = False  # to act on the CPU, where that is faster
    reports: bool = False  # why it is not compiled


def upload(data: Any, device: torch.device, pin_memory: bool) -> Any:
    """A tensor, dict or TensorDict on `device`, in its own dtypes, so images travel as uint8."""
    if isinstance(data, Tensor):
        if not pin_memory or device.type != "cuda" or data.is_cuda:
            return data.to(device)
        # torch keeps pinned blocks for reuse, and holds each until its copy has ended.
        return data.pin_memory().to(device, non_blocking=True)
    if isinstance(data, dict):
        return _moved(data, device, pin_memory) if device.type == "cuda" else data
    if device.type != "cuda":
        return data.to(device)
    moved = data.empty(recurse=True).to(device)
    for key, tensor in _moved(dict(data.items(True, True)), device, pin_memory).items():
        moved.set(key, tensor)
    return moved


def download(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    if all(tensor.is_cpu for tensor in tensors.values()):
        return dict(tensors)
    return _moved(tensors, torch.device("cpu"), pin_memory=False)


def _moved(tensors: Mapping[Any, Tensor], device: torch.device, pin_memory: bool) -> dict[Any, Tensor]:
    """Small tensors travel as one, because each copy waits for the card."""
    small = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor.device.type != device.type and 0 < tensor.nbytes <= _MOST_PACKED
    }
    arrived = {}
    if len(small) > 1:
        pieces = _padded_bytes(list(small.values()))
        parts = upload(torch.cat(pieces), device, pin_memory).split(list(map(len, pieces)))
        for (key, tensor), part in zip(small.items(), parts[::2], strict=True):
            arrived[key] = part.view(tensor.dtype).view(tensor.shape)
    return {
        key: arrived[key] if key in arrived else upload(tensor, device, pin_memory)
        for key, tensor in tensors.items()
    }


def _padded_bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    padding, pieces = tensors[0].new_zeros(_ALIGNMENT, dtype=torch.uint8), []
    for tensor in tensors:
        flat = tensor.detach().contiguous().view(-1).as_strided([tensor.numel()], [1])
        pieces += [flat.view(torch.uint8), padding[: -tensor.nbytes % _ALIGNMENT]]
    return pieces
