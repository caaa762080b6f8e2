"""The built-in network."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from toolkit.models.architecture import Architecture
from toolkit.models.networks.encoders import Encoder
from toolkit.models.networks.layers import Layers
from toolkit.spaces import Spaces


class Towers(nn.Module):
    """Encoder, hidden layers, core and head layers, then the policy's outputs and the value.

    The actor and the critic each have their own layers, unless images or a core make that costly.
    """

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        layers = Layers(architecture, orthogonal=True)
        public, private = architecture.split(spaces)
        self.encoder = layers.encoder(public)
        self.critic_encoder = Encoder(private, architecture.scale_images) if private else None
        is_recurrent = architecture.core != "mlp"
        hidden_width = [self.encoder.width, *architecture.hidden][-1]
        head_widths = [architecture.core_size if is_recurrent else hidden_width, *architecture.head_hidden]

        def head() -> list[nn.Module]:
            return layers.dense(head_widths, ["relu"])

        def body() -> list[nn.Module]:
            return layers.hidden(self.encoder.width) + ([] if is_recurrent else head())

        is_shared = is_recurrent or architecture.encoder or any(leaf.kind == "image" for leaf in public)
        self.trunk = nn.Sequential(*body()) if is_shared else None
        self.core = layers.core(hidden_width)
        self.after_core = nn.Sequential(*head()) if is_recurrent else None
        self.state_size = self.core.state_size if self.core else 0

        def tower(outputs: int, gain: float) -> nn.Sequential:
            own = [] if is_shared else body()
            return nn.Sequential(*own, layers.linear(head_widths[-1], outputs, gain))

        self.actor = tower(spaces.output_width, gain=0.01)  # so the first policy is nearly uniform
        values = 1 + architecture.cost_critic
        self.critic = tower(values, architecture.critic_gain) if architecture.critic else None
        if self.critic_encoder is not None:  # its keys need layers of their own, whatever else is shared
            inputs = self.critic_encoder.width + (head_widths[-1] if is_shared else self.encoder.width)
            last_width = [inputs, *architecture.hidden][-1]
            own = [*layers.hidden(inputs), layers.linear(last_width, values, architecture.critic_gain)]
            self.critic = nn.Sequential(*own)

    def act(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The policy's outputs for one step, and the core's next state."""
        features, state = self._features(inputs)
        return self.actor(features), state

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        features, _ = self._features(inputs)
        outputs = self.actor(features)
        if self.critic_encoder is not None:
            features = torch.cat([features, self.critic_encoder(inputs)], -1)
        if self.critic is None:
            return outputs, outputs.new_zeros(*outputs.shape[:-1], 1)
        return outputs, self.critic(features)

    def critic_parameters(self) -> list[nn.Parameter]:
        parts = [part for part in (self.critic, self.critic_encoder) if part is not None]
        return [parameter for part in parts for parameter in part.parameters()]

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
