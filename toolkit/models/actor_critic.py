"""The built-in model, and its two faces for TorchRL's losses."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from toolkit.errors import InputError
from toolkit.models.agent import Agent
from toolkit.models.architecture import Architecture, action_scale
from toolkit.models.decider import Tensors, with_state
from toolkit.models.distribution import FORBIDDEN, ActionDistribution, chances, choose_tensors
from toolkit.models.networks.custom import CustomNetwork
from toolkit.models.networks.in_numpy import NumpyLayers
from toolkit.models.networks.siamese import GOAL, HISTORY, Siamese
from toolkit.models.networks.towers import Towers
from toolkit.models.normalizer import Normalizer, as_networks_see, built_in_leaves
from toolkit.spaces import MASK, Arrays, Spaces

# A learner runs the network once and leaves the results here, so a shared trunk does not run twice.
_OUTPUTS, _VALUE = "_outputs", "_value"


class ActorCritic(Agent):
    """A network with its action distribution and normalisers. It reads raw observations."""

    action_middle: Tensor
    action_reach: Tensor
    gives_outputs = True

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.spaces, self.architecture = spaces, architecture
        self.network = _make_network(as_networks_see(spaces, architecture), architecture)
        self.normalizer = _make_normalizer(spaces, architecture)
        self.state_size = self.network.state_size
        self.is_recurrent = self.state_size > 0
        self.actor_leaves, _ = architecture.split(spaces)
        self.input_keys = list(spaces.empty_observations(0))
        if self.is_recurrent:
            self.input_keys += ["core_state", "is_init"]
        count = 1 if architecture.shared_std else spaces.continuous
        first_log_std = torch.full((count,), architecture.log_std / architecture.log_std_scale)
        self.log_std = nn.Parameter(first_log_std) if spaces.continuous else None
        middle, reach = action_scale(spaces, architecture)
        self.scales_actions = bool(middle.any() or (reach != 1).any())
        self.register_buffer("action_middle", middle, persistent=False)
        self.register_buffer("action_reach", reach, persistent=False)

    @classmethod
    def from_config(cls, spaces: Spaces, config: Any) -> "ActorCritic":
        return cls(spaces, Architecture.from_config(config))

    @property
    def actor(self) -> TensorDictModuleBase:
        """The policy, for a TorchRL loss or collector."""
        return _Actor(self)

    @property
    def critic(self) -> TensorDictModuleBase:
        """The value function, for a TorchRL loss."""
        return _Critic(self)

    def forward(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The action distribution's parameters and the value, at every step of `batch`."""
        outputs, value = self.network(self.normalizer(batch, self.spaces.leaves))
        return self._finished(outputs, batch), value

    def outputs(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The action distribution's parameters for one step, and the core's next state. No critic runs."""
        outputs, state = self.network.act(self.normalizer(inputs, self.actor_leaves))
        return self._finished(outputs, inputs), state

    def decide(self, inputs: Mapping[str, Tensor], sample: bool) -> Tensors:
        outputs, state = self.outputs(inputs)
        return with_state({"outputs": outputs}, state)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        return self.distribution(outputs).log_prob(action)

    @torch.no_grad()
    def log_prob_of(self, batch: TensorDict) -> Tensor:
        """The log-density that it gives each `action` of `batch`. No critic runs."""
        return self.log_prob(self.outputs(batch)[0], batch["action"])

    def in_numpy(self, envs: int) -> Callable[[Arrays], np.ndarray] | None:
        network = self.network
        if not isinstance(network, Towers) or network.trunk is not None or self.device.type != "cpu":
            return None
        has_only_vectors = all(leaf.kind == "vector" for leaf in self.actor_leaves)
        if self.architecture.squash_mean or not (has_only_vectors and NumpyLayers.suits(network.actor, envs)):
            return None
        layers = NumpyLayers(network.actor, {x.key: self.normalizer.of(x.key) for x in self.actor_leaves})
        logits, scales, is_masked = sum(self.spaces.choices), self.scales_actions, self.spaces.masked

        def outputs(observations: Arrays) -> np.ndarray:
            values = layers(observations)
            if scales:
                values[:, logits:] = (
                    self.action_middle.numpy() + self.action_reach.numpy() * values[:, logits:]
                )
            if is_masked:
                values[:, :logits][~observations[MASK]] = FORBIDDEN
            return values

        return outputs

    def greedy(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        outputs, state = self.outputs(inputs)
        return choose_tensors(self.spaces, outputs), state

    def value(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        return self.unscale_value(self(inputs)[1][..., :1]) if self.architecture.critic else None

    def probabilities(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        return chances(self.spaces, self.outputs(inputs)[0], inputs.get(MASK))

    def metrics(self) -> dict[str, Tensor]:
        return {} if (std := self.action_std()) is None else {"policy_std": std.mean()}

    def _finished(self, outputs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        if not (self.spaces.masked or self.architecture.squash_mean or self.scales_actions):
            return outputs
        logits, means = outputs.split([sum(self.spaces.choices), self.spaces.continuous], -1)
        if self.spaces.masked:
            logits = logits.masked_fill(~inputs[MASK], FORBIDDEN)
        if self.architecture.squash_mean:
            means = means.tanh()
        if self.scales_actions:
            means = self.action_middle + self.action_reach * means
        return torch.cat([logits, means], -1)

    def _log_std(self) -> Tensor | None:
        if self.log_std is None:
            return None
        log_std = self.log_std * self.architecture.log_std_scale
        return log_std + self.action_reach.log() if self.scales_actions else log_std

    def with_outputs(self, batch: TensorDict, bf16: bool = False) -> TensorDict:
        """With `bf16` the network runs in bfloat16. The distribution and the loss stay in float32."""
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if bf16 else nullcontext():
            outputs, value = self(batch)
        results = {_OUTPUTS: outputs.float(), _VALUE: value.float()}
        for result in results.values():
            vars(result)["_sources"] = [(source, source._version) for source in self._sources(batch)]
        return batch.copy().update(results)

    def _sources(self, batch: TensorDict) -> list[Tensor]:
        return [*(batch.get(key) for key in self.input_keys), *self.parameters()]

    def _result(self, batch: TensorDict, key: str) -> Tensor:
        """What `with_outputs` left, unless the loss has altered the inputs or swapped the weights."""
        kept = batch.get(key, None)
        if sources := getattr(kept, "_sources", None):
            pairs = zip(sources, self._sources(batch), strict=True)
            if all(old is now and version == now._version for (old, version), now in pairs):
                return kept if torch.is_grad_enabled() else kept.detach()
        outputs, value = self(batch)
        return value if key == _VALUE else outputs

    def distribution(self, outputs: Tensor) -> ActionDistribution:
        return ActionDistribution(self.spaces, outputs, self._log_std())

    def action_std(self) -> Tensor | None:
        """The standard deviation of each continuous action."""
        log_std = self._log_std()
        return None if log_std is None else log_std.detach().exp()

    def critic_parameters(self) -> list[nn.Parameter]:
        """The parameters that have no effect on actions."""
        return self.network.critic_parameters()

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "actor-critic",
            "spaces": self.spaces.describe(),
            "architecture": self.architecture.describe(),
        }

    @classmethod
    def from_description(cls, description: dict[str, Any], **code: Any) -> "ActorCritic":
        """`code` is a `network` or `encoder` to use in place of the one that the description names."""
        with torch.random.fork_rng(devices=[]):  # loading a policy must not move the caller's generator
            spaces = Spaces.from_description(description["spaces"])
            return cls(spaces, Architecture.from_description(description["architecture"], code))


def _make_network(spaces: Spaces, architecture: Architecture) -> Towers | Siamese | CustomNetwork:
    if architecture.network == "towers":
        return Towers(spaces, architecture)
    if architecture.cost_critic:
        raise InputError("A cost critic needs --network towers. Give your own layers as --encoder.")
    if architecture.network == "siamese":
        return Siamese(spaces, architecture)
    return CustomNetwork(spaces, architecture)


def _make_normalizer(spaces: Spaces, architecture: Architecture) -> Normalizer:
    if architecture.network == "siamese":  # a goal is a view like any other
        return Normalizer([x for x in spaces.leaves if x.key == HISTORY], architecture, {GOAL: HISTORY})
    return Normalizer(built_in_leaves(spaces, architecture), architecture)


class _Actor(TensorDictModuleBase):
    def __init__(self, model: ActorCritic) -> None:
        super().__init__()
        self.model = model
        self.in_keys = [*model.input_keys, _OUTPUTS]
        self.out_keys = ["action", "action_log_prob"]
        self.dist_sample_keys, self.log_prob_keys = ["action"], ["action_log_prob"]
        # `KLPENPPOLoss` looks for such a module, only to learn which key holds the old distribution.
        self.old = ProbabilisticTensorDictModule(["current_distribution"], ["action"])

    def get_dist(self, batch: TensorDict) -> ActionDistribution:
        return self.model.distribution(self.model._result(batch, _OUTPUTS))

    def build_dist_from_params(self, batch: TensorDict) -> ActionDistribution:
        """The policy as it was when `add_values` ran, for `KLPENPPOLoss`."""
        return ActionDistribution.unpacked(self.model.spaces, batch["current_distribution"])

    def forward(self, batch: TensorDict) -> TensorDict:
        distribution = self.get_dist(batch)
        action = distribution.sample()
        return batch.set("action", action).set("action_log_prob", distribution.log_prob(action))


class _Critic(TensorDictModuleBase):
    def __init__(self, model: ActorCritic) -> None:
        super().__init__()
        self.model = model
        self.in_keys = [*model.input_keys, _VALUE]
        self.out_keys = ["state_value"]

    def forward(self, batch: TensorDict) -> TensorDict:
        return batch.set("state_value", self.model._result(batch, _VALUE))
