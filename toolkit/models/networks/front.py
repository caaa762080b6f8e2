"""What a `TensorDictAgent`'s actor and critics share: a user's encoder, a recurrent core, or nothing."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from toolkit.models.architecture import Architecture
from toolkit.models.networks.cores import unrolling
from toolkit.models.networks.layers import Layers
from toolkit.models.normalizer import as_networks_see
from toolkit.spaces import FEATURES, Leaf, Spaces

Observations = Mapping[str, Tensor]


class Front(nn.Module):
    """If it has layers, networks read their result as `features`, in place of the actor's observations.

    A core's output stands beside its input there, so that nothing of the present has to pass through it.
    """

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        spaces = as_networks_see(spaces, architecture)
        self.leaves, private = architecture.split(spaces)
        self.actor_spaces = spaces.with_leaves(self.leaves) if private else spaces
        self.critic_spaces = spaces
        self.has_layers = bool(architecture.encoder) or architecture.core != "mlp"
        self.state_size = 0
        if not self.has_layers:
            return
        layers = Layers(architecture, orthogonal=True)
        self.encoder = layers.encoder(self.leaves)
        width = self.encoder.width
        if (core := layers.core(architecture.core_size)) is not None:
            self.before_core = nn.Sequential(
                *layers.dense([width, architecture.core_size], architecture.activation)
            )
            self.core, self.state_size = core, core.state_size
            width += architecture.core_size
        features = Leaf(FEATURES, (), "features", Box(-np.inf, np.inf, (width,)), np.dtype(np.float32))
        self.actor_spaces = spaces.with_leaves([features])
        self.critic_spaces = spaces.with_leaves([features, *private])

    def step(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The features of one step, and the core's next state."""
        encoded = self.encoder(observations).float()
        if state is None:
            return encoded, None
        memory, state = self.core.step(self.before_core(encoded), state)
        return torch.cat([encoded, memory], -1), state

    def unroll(self, observations: Observations, state: Tensor) -> Tensor:
        """The features of (rows, steps) of observations, each row of one episode, from its first `state`."""
        encoded = self.encoder(observations).float()
        no_starts = encoded.new_zeros(encoded.shape[:2], dtype=torch.bool)
        with unrolling(self, torch.compiler.is_compiling()):
            memory = self.core(self.before_core(encoded), state, no_starts)
        return torch.cat([encoded, memory.float()], -1)

    @torch.no_grad()
    def state_after(self, observations: Observations, state: Tensor, counts: Tensor) -> Tensor:
        """The core's state after the steps that `counts` flags, of (rows, steps) of observations."""
        inputs = self.before_core(self.encoder(observations))
        for step_inputs, step_counts in zip(inputs.unbind(1), counts.unbind(1), strict=True):
            state = torch.where(step_counts[:, None], self.core.step(step_inputs, state)[1], state)
        return state
