"""Pieces for a TorchRL network of your own."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from toolkit.models.architecture import Architecture
from toolkit.models.networks.encoders import Encoder
from toolkit.models.networks.layers import Layers, Output
from toolkit.spaces import Spaces


class WithinBounds(nn.Module):
    """From any numbers, through tanh, to continuous actions within their bounds."""

    middle: Tensor
    reach: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        low, high = spaces.bounds.values()
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("reach", (high - low) / 2)

    def forward(self, values: Tensor) -> Tensor:
        return self.middle + self.reach * values.tanh()


class Features(nn.Module):
    """Any observation as `width` numbers. Call it with the entries under `spaces.keys`, in that order.

    Vectors are flattened, discrete values are one-hot, and images go through convolutions. `with_action` is
    for a Q-function: a continuous action comes last, and is scaled from its bounds to [-1, 1], times
    `action_gain`.
    """

    def __init__(self, spaces: Spaces, with_action: bool = False, action_gain: float = 1.0) -> None:
        super().__init__()
        self.encoder, self._action_gain = Encoder(spaces.leaves), action_gain
        self.width = self.encoder.width + (spaces.continuous if with_action else 0)
        self._keys = [leaf.key for leaf in spaces.leaves]
        self.bounds = WithinBounds(spaces) if with_action else None

    def forward(self, *entries: Tensor) -> Tensor:
        features = self.encoder(dict(zip(self._keys, entries, strict=self.bounds is None)))
        if self.bounds is None:
            return features
        action = (entries[-1] - self.bounds.middle) / self.bounds.reach
        return torch.cat([features, action * self._action_gain], -1)


def perceptron(
    spaces: Spaces,
    hidden: Sequence[int],
    outputs: int,
    out_keys: Sequence[str],
    *last: nn.Module,
    with_action: bool = False,
    action_gain: float = 1.0,
    layer_norm: bool = False,
    activation: Sequence[Any] = ("relu",),
) -> TensorDictModule:
    """`Features`, layers of the widths `hidden`, a linear layer, and then the modules `last`."""
    shape = Architecture(hidden=tuple(hidden), activation=tuple(activation), layer_norm=layer_norm)
    features, layers = Features(spaces, with_action, action_gain), Layers(shape, orthogonal=False)
    hidden_layers = layers.hidden(features.width)
    output = layers.linear([features.width, *hidden][-1], outputs, kind=Output)
    network = _Perceptron(features, nn.Sequential(*hidden_layers, output, *last))
    in_keys = [*spaces.keys, "action"] if with_action else spaces.keys
    return TensorDictModule(network, in_keys, list(out_keys))


class _Perceptron(nn.Module):
    def __init__(self, features: Features, layers: nn.Sequential) -> None:
        super().__init__()
        self.features, self.layers = features, layers

    def forward(self, *entries: Tensor) -> Tensor:
        return self.layers(self.features(*entries))
