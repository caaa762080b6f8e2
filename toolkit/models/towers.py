"""The built-in network."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from toolkit.errors import InputError
from toolkit.models.architecture import Architecture
from toolkit.models.cores import Core
from toolkit.models.custom import CustomEncoder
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
    """Encoder, hidden layers, core and head layers, then the policy's outputs and the value.

    The actor and the critic each have their own layers, unless images or a core make that costly.
    """

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        private = spaces.leaves_under(architecture.critic_keys, "--critic-keys")
        public = [leaf for leaf in spaces.leaves if leaf not in private]
        if not public or (private and not architecture.critic):
            raise InputError("--critic-keys needs a recipe with a critic, and must leave the actor a key.")
        scaling = (architecture.normalize, architecture.scale_images, architecture.normalize_images)
        self.encoder: Encoder | CustomEncoder = (
            CustomEncoder(architecture.encoder, public) if architecture.encoder else Encoder(public, *scaling)
        )
        self.critic_encoder = Encoder(private, *scaling) if private else None
        widths = [self.encoder.width, *architecture.hidden]
        is_recurrent = architecture.core != "mlp"
        head_widths = [architecture.core_size if is_recurrent else widths[-1], *architecture.head_hidden]

        def hidden() -> Iterator[nn.Module]:
            return dense(widths, architecture.activation)

        def head() -> Iterator[nn.Module]:
            return dense(head_widths, ["relu"])

        is_shared = is_recurrent or architecture.encoder or any(leaf.kind == "image" for leaf in public)
        self.trunk = nn.Sequential(*hidden(), *([] if is_recurrent else head())) if is_shared else None
        self.core, self.after_core = None, None
        if is_recurrent:
            self.core = Core(architecture.core, widths[-1], architecture.core_size, architecture.core_layers)
            self.after_core = nn.Sequential(*head())
        self.state_size = self.core.state_size if self.core else 0

        def tower(outputs: int, gain: float) -> nn.Sequential:
            own = [] if is_shared else [*hidden(), *head()]
            return nn.Sequential(*own, linear(head_widths[-1], outputs, gain))

        self.actor = tower(spaces.output_width, gain=0.01)  # so the first policy is nearly uniform
        self.critic = tower(1, gain=1) if architecture.critic else None
        if self.critic_encoder is not None:  # its keys need layers of their own, whatever else is shared
            joined = [
                self.critic_encoder.width + (head_widths[-1] if is_shared else widths[0]),
                *architecture.hidden,
            ]
            self.critic = nn.Sequential(
                *dense(joined, architecture.activation), linear(joined[-1], 1, gain=1)
            )

    def act(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The policy's outputs for one step, and the core's next state."""
        features, state = self._features(inputs)
        return self.actor(features), state

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        features, _ = self._features(inputs)
        outputs = self.actor(features)
        if self.critic_encoder is not None:
            features = torch.cat([features, self.critic_encoder(inputs)], -1)
        return outputs, outputs.new_zeros(*outputs.shape[:-1], 1) if self.critic is None else self.critic(
            features
        )

    def critic_parameters(self) -> list[nn.Parameter]:
        return [
            p for part in (self.critic, self.critic_encoder) if part is not None for p in part.parameters()
        ]

    def _features(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        features, state = self.encoder(inputs), None
        if self.trunk is not None:
            features = self.trunk(features)
        if self.core is None or self.after_core is None:
            return features, None
        if features.ndim == 2:
            features, state = self.core.step(features, inputs["core_state"])
        else:
            features = self.core(features, inputs["core_state"][:, 0], inputs["is_init"].squeeze(-1))
        return self.after_core(features), state


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def dense(widths: Sequence[int], activations: Sequence[str]) -> Iterator[nn.Module]:
    for (inputs, outputs), name in zip(itertools.pairwise(widths), itertools.cycle(activations)):
        yield linear(inputs, outputs, gain=4 if name == "sigmoid" else math.sqrt(2))  # its slope is 1/4
        yield _ACTIVATIONS[name]()
