"""The one builder of layers. `Towers`, `perceptron` and `Front` only arrange what it gives."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from toolkit.models.architecture import Architecture
from toolkit.models.networks.cores import Core
from toolkit.models.networks.custom import CustomEncoder
from toolkit.models.networks.encoders import Encoder
from toolkit.spaces import Leaf

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky-relu": functools.partial(nn.LeakyReLU, 0.1),
    "elu": nn.ELU,
    "sigmoid": nn.Sigmoid,
}


class Output(nn.Linear):
    """A last layer. Under autocast it gives the weights' own type, so that the loss stays precise."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self.weight.dtype)


@dataclass(frozen=True)
class Layers:
    """Policy gradients are published with `orthogonal` weights, and Q-learning with torch's own."""

    architecture: Architecture
    orthogonal: bool

    def encoder(self, leaves: Sequence[Leaf]) -> Encoder | CustomEncoder:
        if self.architecture.encoder:
            return CustomEncoder(self.architecture.encoder, leaves)
        return Encoder(leaves, self.architecture.scale_images)

    def hidden(self, inputs: int) -> list[nn.Module]:
        return self.dense([inputs, *self.architecture.hidden], self.architecture.activation)

    def dense(self, widths: Sequence[int], activations: Sequence[str]) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for (inputs, outputs), name in zip(itertools.pairwise(widths), itertools.cycle(activations)):
            gain = 4 if name == "sigmoid" else math.sqrt(2)  # a sigmoid's slope is 1/4
            layers.append(self.linear(inputs, outputs, gain))
            if self.architecture.layer_norm:
                layers.append(nn.LayerNorm(outputs, elementwise_affine=False))
            layers.append(_ACTIVATIONS[name]())
        return layers

    def core(self, inputs: int) -> Core | None:
        shape = self.architecture
        return None if shape.core == "mlp" else Core(shape.core, inputs, shape.core_size, shape.core_layers)

    def linear(
        self, inputs: int, outputs: int, gain: float = math.sqrt(2), kind: type = nn.Linear
    ) -> nn.Linear:
        layer = kind(inputs, outputs)
        if self.orthogonal:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        return layer


def weighted_layers(*modules: nn.Module | None) -> list[Any]:
    """Their linear and convolutional layers, in order."""
    found = (part for module in modules if module is not None for part in module.modules())
    return [part for part in found if isinstance(part, nn.Linear | nn.Conv2d)]
