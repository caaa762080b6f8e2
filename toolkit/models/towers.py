"""The built-in network."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor, nn

from toolkit.models.architecture import Architecture
from toolkit.models.encoders import Encoder
from toolkit.spaces import Spaces

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky-relu": functools.partial(nn.LeakyReLU, 0.1),
    "elu": nn.ELU,
    "sigmoid": nn.Sigmoid,
}


class Towers(nn.Module):
    """An encoder under two separate stacks of layers, the actor's and the critic's."""

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.encoder = Encoder(spaces.leaves, architecture.normalize)
        widths = [self.encoder.width, *architecture.hidden]
        # A small last layer makes the first policy nearly uniform.
        self.actor = nn.Sequential(
            *dense(widths, architecture.activation), linear(widths[-1], spaces.output_width, gain=0.01)
        )
        self.critic = nn.Sequential(*dense(widths, architecture.activation), linear(widths[-1], 1, gain=1))

    def act(self, observations: Mapping[str, Tensor]) -> Tensor:
        return self.actor(self.encoder(observations))

    def forward(self, observations: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        features = self.encoder(observations)
        return self.actor(features), self.critic(features)


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def dense(widths: Sequence[int], activations: Sequence[str]) -> Iterator[nn.Module]:
    for (inputs, outputs), name in zip(itertools.pairwise(widths), itertools.cycle(activations)):
        yield linear(inputs, outputs)
        yield _ACTIVATIONS[name]()
