"""The built-in MLP's actor in NumPy. For a few envs, torch's dispatch costs several times the arithmetic."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from toolkit.models.normalizer import CLIP
from toolkit.models.towers import Towers
from toolkit.spaces import MASK, Arrays

if TYPE_CHECKING:
    from toolkit.models.actor_critic import ActorCritic

# Past this many multiplications in a layer torch is as fast, and NumPy's BLAS would start threads of its own.
_LARGEST_PRODUCT = 2**18
_Layer = Callable[[np.ndarray], np.ndarray]
_ACTIVATIONS: dict[type, _Layer] = {nn.Tanh: np.tanh, nn.ReLU: lambda values: np.maximum(values, 0)}


class NumpyActor:
    """It reads the model's own memory, so it follows every update."""

    def __init__(self, model: "ActorCritic") -> None:
        self._model = model
        network: Any = model.network
        self._network, self._first_weight = network, network.actor[0].weight
        self._address = 0

    @staticmethod
    def suits(model: "ActorCritic", envs: int) -> bool:
        network, architecture = model.network, model.architecture
        if type(network) is not Towers or network.trunk is not None or model.device.type != "cpu":
            return False
        return (
            all(leaf.kind == "vector" for leaf in model.actor_leaves)
            and not architecture.squash_mean
            and all(type(layer) in (nn.Linear, *_ACTIVATIONS) for layer in network.actor)
            and envs * max(weight.numel() for weight in network.actor.parameters()) <= _LARGEST_PRODUCT
        )

    def __call__(self, observations: Arrays) -> np.ndarray:
        if self._first_weight.data_ptr() != self._address:  # a `Learner` moves the weights into one tensor
            self._address, self._layers = self._first_weight.data_ptr(), self._read_layers()
        spaces = self._model.spaces
        arrays = (observations[leaf.key] for leaf in self._model.actor_leaves)
        parts = [array.reshape(len(array), -1) for array in arrays]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        for layer in self._layers:
            values = layer(values)
        if self._model.scales_actions:
            means = values[:, sum(spaces.choices) :]
            means[:] = self._model.action_middle.numpy() + self._model.action_reach.numpy() * means
        if spaces.masked:
            values[:, : sum(spaces.choices)][~observations[MASK]] = -1e9
        return values

    def _read_layers(self) -> list[_Layer]:
        layers = [_ACTIVATIONS.get(type(layer)) or _affine(layer) for layer in self._network.actor]
        if (moments := self._network.encoder.moments) is None:
            return layers
        shift, scale = moments.shift.numpy(), moments.scale.numpy()
        return [lambda values: np.minimum(np.maximum((values - shift) * scale, -CLIP), CLIP), *layers]


def _affine(layer: nn.Linear) -> _Layer:
    weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
    return lambda values: values @ weight + bias
