"""Pieces for a TorchRL network of your own."""

from collections.abc import Sequence

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from toolkit.models.encoders import Encoder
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
    for a Q-function: a continuous action comes last, and is scaled from its bounds to [-1, 1].
    """

    def __init__(self, spaces: Spaces, with_action: bool = False) -> None:
        super().__init__()
        self.encoder = Encoder(spaces.leaves, normalize=False)
        self.width = self.encoder.width + spaces.continuous * with_action
        self._keys = [leaf.key for leaf in spaces.leaves]
        self.bounds = WithinBounds(spaces) if with_action else None

    def forward(self, *entries: Tensor) -> Tensor:
        features = self.encoder(dict(zip(self._keys, entries, strict=self.bounds is None)))
        if self.bounds is None:
            return features
        return torch.cat([features, (entries[-1] - self.bounds.middle) / self.bounds.reach], -1)


def perceptron(
    spaces: Spaces,
    hidden: Sequence[int],
    outputs: int,
    out_keys: Sequence[str],
    *last: nn.Module,
    with_action: bool = False,
    layer_norm: bool = False,
) -> TensorDictModule:
    """`Features`, ReLU layers of the widths `hidden`, a linear layer, and then the modules `last`."""
    features, layers = Features(spaces, with_action), list[nn.Module]()
    widths = [features.width, *hidden]
    for before, width in zip(widths, hidden, strict=False):
        layers += [
            nn.Linear(before, width),
            *[nn.LayerNorm(width, elementwise_affine=False)] * layer_norm,
            nn.ReLU(),
        ]
    network = _Perceptron(features, nn.Sequential(*layers, nn.Linear(widths[-1], outputs), *last))
    return TensorDictModule(network, [*spaces.keys, *["action"] * with_action], list(out_keys))


class _Perceptron(nn.Module):
    def __init__(self, features: Features, layers: nn.Sequential) -> None:
        super().__init__()
        self.features, self.layers = features, layers

    def forward(self, *entries: Tensor) -> Tensor:
        return self.layers(self.features(*entries))
