"""The settings that decide a network's shape. A checkpoint stores them, so loading needs no recipe."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from toolkit.config.base import with_older_defaults
from toolkit.config.files import from_stored
from toolkit.config.groups import NetworkSettings
from toolkit.spaces import Spaces

_NO_BOUND = 1e8  # some envs write the largest float for that


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(NetworkSettings):
    critic: bool = True

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        """Takes each field that `config` has, so a recipe offers only the ones that it needs."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: getattr(config, name) for name in names if hasattr(config, name)})

    @classmethod
    def from_description(cls, stored: dict[str, Any], code: dict[str, Any]) -> "Architecture":
        """`code` is a `network` or `encoder` to use in place of the one that is stored."""
        return cls(**with_older_defaults(cls, from_stored(stored)) | code)


def action_scale(spaces: Spaces, architecture: Architecture) -> tuple[Tensor, Tensor]:
    """What a network's 0 and 1 stand for, for each continuous action: the middle, and the reach from there.

    Bounds such as [-0.4, 0.4] or [-3, 3] suit a unit Gaussian as they are, unless its mean is squashed. A
    user's own network gives means in the env's units.
    """
    middle, reach = torch.zeros(spaces.continuous), torch.ones(spaces.continuous)
    if not architecture.scale_actions or architecture.network not in ("towers", "siamese"):
        return middle, reach
    for index, (low, high) in enumerate(zip(*(side.tolist() for side in spaces.limits), strict=True)):
        if low > -_NO_BOUND and high < _NO_BOUND:
            if low < high and (architecture.squash_mean or not (low == -high and 0.25 <= high <= 4)):
                middle[index], reach[index] = (low + high) / 2, (high - low) / 2
        elif low > 0 or high < 0:
            middle[index] = low + 1 if low > 0 else high - 1
    return middle, reach
