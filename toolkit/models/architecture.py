"""The settings that decide a network's shape. A checkpoint stores them, so loading needs no recipe."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from toolkit.config.bases import AgentConfig, OffPolicyConfig, QLearningConfig
from toolkit.config.fields import settings_of
from toolkit.config.learning_groups import LayerSettings, NetworkSettings, NormalizerSettings
from toolkit.config.toml import from_stored, simplified
from toolkit.errors import InputError
from toolkit.spaces import Leaf, Spaces

_NO_BOUND = 1e8  # some envs write the largest float for that


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(NetworkSettings):
    critic: bool = True
    cost_critic: bool = False  # whether the critic has a second output, for a cost
    bounds_values: bool = False  # whether a `Replay` limits the scale of rewards

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        """Takes each field that `config` has, so a recipe offers only the ones that it needs."""
        return cls._taking(config, [field.name for field in dataclasses.fields(cls)])

    @classmethod
    def for_own_policy(cls, config: Any) -> "Architecture":
        """Takes only the groups that are among an `AgentConfig`'s bases. A like name may be the user's."""
        if isinstance(config, QLearningConfig):
            return dataclasses.replace(cls._taking(config, settings_of(LayerSettings)), bounds_values=True)
        if isinstance(config, AgentConfig) and isinstance(config, NormalizerSettings):
            return cls._taking(config, settings_of(NormalizerSettings))
        if isinstance(config, OffPolicyConfig):
            return dataclasses.replace(RAW, normalize=config.normalize, normalize_eps=config.normalize_eps)
        return RAW

    @classmethod
    def _taking(cls, config: Any, names: Iterable[str]) -> "Architecture":
        values = {name: getattr(config, name) for name in names if hasattr(config, name)}
        architecture = cls(**values)
        settings = config if isinstance(config, NormalizerSettings) else architecture
        return dataclasses.replace(architecture, normalize_rewards=settings._scales_by_returns)

    @classmethod
    def from_description(cls, stored: dict[str, Any], code: dict[str, Any]) -> "Architecture":
        """`code` is a `network` or `encoder` to use in place of the one that is stored."""
        return cls(**from_stored(stored) | code)

    def describe(self) -> dict[str, Any]:
        return simplified(vars(self))

    def split(self, spaces: Spaces) -> tuple[list[Leaf], list[Leaf]]:
        """The leaves that the actor sees, and those that only the critic does."""
        private = spaces.leaves_under(self.critic_keys, "--critic-keys")
        public = [leaf for leaf in spaces.leaves if leaf not in private]
        if not public or (private and not self.critic):
            raise InputError("--critic-keys needs a recipe with a critic, and must leave the actor a key.")
        return public, private


RAW = Architecture(normalize=False, normalize_rewards=False)


def action_scale(spaces: Spaces, architecture: Architecture) -> tuple[Tensor, Tensor]:
    """What a network's 0 and 1 stand for, for each continuous action: the middle, and the reach from there.

    A user's own network gives means in the env's units.
    """
    middle, reach = torch.zeros(spaces.continuous), torch.ones(spaces.continuous)
    if not architecture.scale_actions or architecture.network not in ("towers", "siamese"):
        return middle, reach
    for index, (low, high) in enumerate(zip(*(side.tolist() for side in spaces.limits), strict=True)):
        if low > -_NO_BOUND and high < _NO_BOUND:
            is_near = low == -high and 0.25 <= high <= 4
            if low < high and (architecture.scale_near_bounds or architecture.squash_mean or not is_near):
                middle[index], reach[index] = (low + high) / 2, (high - low) / 2
        elif low > 0 or high < 0:
            middle[index] = low + 1 if low > 0 else high - 1
    return middle, reach
