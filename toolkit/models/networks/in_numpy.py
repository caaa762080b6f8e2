"""The built-in MLP's actor in NumPy. For a few envs, torch's dispatch costs several times the arithmetic."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import nn

from toolkit.models.moments import CLIP, RunningMoments
from toolkit.spaces import Arrays

# Past this many multiplications in a layer torch is as fast, and NumPy's BLAS would start threads of its own.
_LARGEST_PRODUCT = 2**18

_Layer = Callable[[np.ndarray], np.ndarray]
_ACTIVATIONS: dict[type, _Layer] = {nn.Tanh: np.tanh, nn.ReLU: lambda values: np.maximum(values, 0)}


class NumpyLayers:
    """It reads the layers' own memory, so it follows every update. `inputs` has each key's statistics."""

    def __init__(self, layers: nn.Sequential, inputs: Mapping[str, RunningMoments | None]) -> None:
        self._modules, self._moments = layers, inputs
        self._first_weight = next(layers.parameters())
        self._address = 0

    @staticmethod
    def suits(layers: nn.Sequential, envs: int) -> bool:
        is_known = all(type(layer) in (nn.Linear, *_ACTIVATIONS) for layer in layers)
        return is_known and envs * max(weight.numel() for weight in layers.parameters()) <= _LARGEST_PRODUCT

    def __call__(self, observations: Arrays) -> np.ndarray:
        if self._first_weight.data_ptr() != self._address:  # a `Learner` moves the weights into one tensor
            self._read_memory()
        parts = []
        for key, standardize in self._inputs:
            array = observations[key]
            parts.append(standardize(array.reshape(len(array), -1)))
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        for layer in self._layers:
            values = layer(values)
        return values

    def _read_memory(self) -> None:
        self._address = self._first_weight.data_ptr()
        self._inputs = [(key, _standardizing(moments)) for key, moments in self._moments.items()]
        self._layers = [
            _affine(x) if isinstance(x, nn.Linear) else _ACTIVATIONS[type(x)] for x in self._modules
        ]


def _standardizing(moments: RunningMoments | None) -> _Layer:
    if moments is None:
        return lambda values: values
    shift, scale = moments.shift.numpy(), moments.scale.numpy()
    return lambda values: np.minimum(np.maximum((values - shift) * scale, -CLIP), CLIP)


def _affine(layer: nn.Linear) -> _Layer:
    weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
    return lambda values: values.dot(weight) + bias
