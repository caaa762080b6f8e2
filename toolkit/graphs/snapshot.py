"""Taking back what a function did to tensors and to the random generators."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Snapshot:
    """The present values of some tensors, and of torch's generators for the CPU and for `device`."""

    def __init__(self, device: torch.device, tensors: Iterable[Tensor] = ()) -> None:
        self._device = device
        self._on_cpu = torch.get_rng_state()
        self._on_card = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        self.tensors: list[Tensor] = []
        self.values: list[Tensor] = []
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        if not tensor.is_meta:
            self.tensors.append(tensor)
            self.values.append(tensor.detach().clone())

    def restore(self) -> None:
        # The earliest last, because a view may have been added after its base had changed.
        for tensor, value in zip(reversed(self.tensors), reversed(self.values), strict=True):
            if not torch.equal(tensor, value.to(tensor.device)):  # an expanded one cannot be written
                tensor.detach().copy_(value)
        torch.set_rng_state(self._on_cpu)
        if self._on_card is not None:
            torch.cuda.set_rng_state(self._on_card, self._device)


def other_generators() -> Any:
    """The state of NumPy's and Python's global generators."""
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]
