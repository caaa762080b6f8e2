"""The built-in model, and its two faces for TorchRL's losses."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from toolkit.config.files import to_stored
from toolkit.graphs.gpu import GpuOptions
from toolkit.models.acting import Acting, DeviceActing
from toolkit.models.agent import Actor, Agent, DeviceActor
from toolkit.models.architecture import Architecture, action_scale
from toolkit.models.custom import CustomNetwork
from toolkit.models.distribution import ActionDistribution, chances, choose_tensors
from toolkit.models.encoders import Encoder
from toolkit.models.normalizer import CLIP, RunningMoments
from toolkit.models.siamese import Siamese
from toolkit.models.towers import Towers
from toolkit.spaces import MASK, Spaces

# A learner runs the network once and leaves the results here, so a shared trunk does not run twice.
_OUTPUTS, _VALUE = "_outputs", "_value"


class ActorCritic(Agent):
    """A network with its action distribution and normalisers. It reads raw observations."""

    action_middle: Tensor
    action_reach: Tensor

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.spaces, self.architecture = spaces, architecture
        self.network = _make_network(spaces, architecture)
        self.state_size = self.network.state_size
        self.is_recurrent = self.state_size > 0
        private = spaces.leaves_under(architecture.critic_keys, "--critic-keys")
        self.actor_leaves = [leaf for leaf in spaces.leaves if leaf not in private]
        self.input_keys = [*spaces.empty_observations(0), *["core_state", "is_init"] * self.is_recurrent]
        count = 1 if architecture.shared_std else spaces.continuous
        first_log_std = torch.full((count,), architecture.log_std / architecture.log_std_scale)
        self.log_std = nn.Parameter(first_log_std) if spaces.continuous else None
        middle, reach = action_scale(spaces, architecture)
        self.scales_actions = bool(middle.any() or (reach != 1).any())
        self.register_buffer("action_middle", middle, persistent=False)
        self.register_buffer("action_reach", reach, persistent=False)
        scales_rewards = architecture.normalize and architecture.normalize_rewards
        self.return_moments = RunningMoments(1) if scales_rewards else None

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
        outputs, value = self.network(batch)
        return self._finished(outputs, batch), value

    def outputs(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The action distribution's parameters for one step, and the core's next state. No critic runs."""
        outputs, state = self.network.act(inputs)
        return self._finished(outputs, inputs), state

    def acting(self, envs: int, gpu: GpuOptions = GpuOptions()) -> Actor:
        return Acting(self, envs, gpu)

    def acting_on_device(self, envs: int, gpu: GpuOptions = GpuOptions()) -> DeviceActor:
        return DeviceActing(self, envs, gpu)

    def greedy(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        outputs, state = self.outputs(inputs)
        return choose_tensors(self.spaces, outputs), state

    def value(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        return self.unscale_value(self(inputs)[1]) if self.architecture.critic else None

    def probabilities(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        return chances(self.spaces, self.outputs(inputs)[0], inputs.get(MASK))

    def metrics(self) -> dict[str, Tensor]:
        return {} if (std := self.action_std()) is None else {"policy_std": std.mean()}

    def _finished(self, outputs: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        if not (self.spaces.masked or self.architecture.squash_mean or self.scales_actions):
            return outputs
        logits, means = outputs.split([sum(self.spaces.choices), self.spaces.continuous], -1)
        if self.spaces.masked:
            logits = logits.masked_fill(~inputs[MASK], -1e9)  # finite, so that the entropy stays so
        means = means.tanh() if self.architecture.squash_mean else means
        return torch.cat(
            [logits, self.action_middle + self.action_reach * means if self.scales_actions else means], -1
        )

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
        return self(batch)[key == _VALUE]

    def distribution(self, outputs: Tensor) -> ActionDistribution:
        return ActionDistribution(self.spaces, outputs, self._log_std())

    def action_std(self) -> Tensor | None:
        """The standard deviation of each continuous action."""
        log_std = self._log_std()
        return None if log_std is None else log_std.detach().exp()

    def critic_parameters(self) -> list[nn.Parameter]:
        """The parameters that have no effect on actions."""
        return self.network.critic_parameters()

    def statistics(self, batch: TensorDict) -> list[Tensor]:
        played = batch.get(("collector", "mask"), None)
        sums = [own for encoder in self._encoders() for own in encoder.statistics(batch, played)]
        if self.return_moments is not None:
            returns = batch["discounted_return"] if played is None else batch["discounted_return"][played]
            sums.append(self.return_moments.sums(returns.reshape(-1, 1)))
        return sums

    def add_statistics(self, statistics: list[Tensor]) -> None:
        for moments, sums in zip(self._normalizers(), statistics, strict=True):
            moments.add(sums)

    def _encoders(self) -> list[Encoder]:
        return [part for part in self.network.children() if isinstance(part, Encoder)]

    def _normalizers(self) -> list[RunningMoments]:
        found = [*(own for encoder in self._encoders() for own in encoder.normalizers()), self.return_moments]
        return [moments for moments in found if moments is not None]

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        """Raw rewards in the units that the critic predicts."""
        if (limit := self.architecture.reward_clip) is not None:
            rewards = rewards.clamp(-limit, limit)
        if self.return_moments is not None:
            rewards = (rewards * self.return_moments.scale).clamp(-CLIP, CLIP)
        return rewards * self.architecture.reward_scale

    def unscale_value(self, value: Tensor) -> Tensor:
        if self.return_moments is not None:
            value = value / self.return_moments.scale
        return value / self.architecture.reward_scale

    def describe(self) -> dict[str, Any]:
        return {"spaces": self.spaces.describe(), "architecture": to_stored(vars(self.architecture))}

    @classmethod
    def from_description(cls, description: dict[str, Any], **code: Any) -> "ActorCritic":
        """`code` is a `network` or `encoder` to use in place of the one that the description names."""
        with torch.random.fork_rng(devices=[]):  # loading a policy must not move the caller's generator
            spaces = Spaces.from_description(description["spaces"])
            return cls(spaces, Architecture.from_description(description["architecture"], code))


def _make_network(spaces: Spaces, architecture: Architecture) -> Towers | Siamese | CustomNetwork:
    if architecture.network in ("towers", "siamese"):
        return (Towers if architecture.network == "towers" else Siamese)(spaces, architecture)
    return CustomNetwork(spaces, architecture)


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
