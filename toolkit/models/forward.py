"""One step of a network for a batch of envs, as a graph where it can be one."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs import Mode, compiled, undisturbed
from toolkit.graphs.gpu import GpuOptions, download, upload
from toolkit.spaces import Arrays

Tensors = dict[Any, Tensor]


class Forward:
    """Calls `function`. Only a row for each of `envs` goes through a graph, which has one shape."""

    def __init__(self, function: Callable[[Tensors], Tensors], envs: int, mode: Mode, reports: bool) -> None:
        def flat(keys: tuple[str, ...], *tensors: Tensor) -> tuple[tuple[Any, ...], list[Tensor]]:
            results = function(dict(zip(keys, tensors, strict=True)))
            return tuple(results), list(results.values())

        self._function, self._envs = function, envs
        self._compiled = compiled(flat, mode, subject="The policy" if reports else None)

    def refresh(self) -> None:
        """Call it before each batch."""
        self._compiled.refresh()

    def __call__(self, inputs: Tensors) -> Tensors:
        """Call it with gradients off."""
        if threading.current_thread() is not threading.main_thread():
            # Tracing affects the whole process, so a collector thread leaves it to the learner.
            with undisturbed:
                return self._function(inputs)
        if len(next(iter(inputs.values()))) != self._envs:
            return self._function(inputs)
        keys, results = self._compiled(tuple(inputs), [tensor.contiguous() for tensor in inputs.values()])
        return dict(zip(keys, results, strict=True))


def as_tensors(arrays: Arrays, device: torch.device, gpu: GpuOptions) -> Tensors:
    return upload({key: torch.from_numpy(array) for key, array in arrays.items()}, device, gpu.pin_memory)


def as_arrays(tensors: Tensors) -> dict[Any, np.ndarray]:
    """Copies, because an output may be a view of a weight."""
    return {key: tensor.numpy(force=True).copy() for key, tensor in download(tensors).items()}
