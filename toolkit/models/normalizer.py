"""An agent's one normaliser. It is part of the model, so workers and checkpoints get it with the weights."""

import dataclasses
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from tensordict import TensorDict
from torch import Tensor, nn

from toolkit.graphs.gpu import upload
from toolkit.models.architecture import RAW, Architecture
from toolkit.models.moments import CLIP, BoundedReturns, PixelMoments, RunningMoments, VectorMoments
from toolkit.models.networks.encoders import Pixels
from toolkit.spaces import Leaf, Spaces


class Normalizer(nn.Module):
    """Standardises some leaves of an observation, and scales rewards. By default it changes nothing.

    `borrowed` maps a key to another whose statistics it takes, as a goal takes those of a view.
    """

    def __init__(
        self,
        leaves: Sequence[Leaf] = (),
        architecture: Architecture = RAW,
        borrowed: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        borrowed = borrowed or {}
        self.moments = nn.ModuleDict()
        self._names: dict[str, str] = {}  # of the moments for each key
        for leaf in leaves:
            if leaf.key not in borrowed and (moments := _moments_for(leaf, architecture)) is not None:
                self._names[leaf.key] = leaf.module_name
                self.moments[leaf.module_name] = moments
        for key, lender in borrowed.items():
            if lender in self._names:
                self._names[key] = self._names[lender]
        self._counted = [leaf.key for leaf in leaves if leaf.key in self._names]
        self.return_moments = _moments_of_returns(architecture)
        self.reward_clip, self._reward_scale = architecture.reward_clip, architecture.reward_scale
        self.changes_rewards = bool(self.return_moments or self.reward_clip or self._reward_scale != 1)

    @property
    def changes_observations(self) -> bool:
        return bool(self._names)

    @property
    def statistics_count(self) -> int:
        return len(self._counted) + (self.return_moments is not None)

    def of(self, key: str) -> RunningMoments | None:
        return cast(RunningMoments, self.moments[self._names[key]]) if key in self._names else None

    def forward(self, inputs: Mapping[str, Tensor], leaves: Iterable[Leaf]) -> Mapping[str, Tensor]:
        """`inputs` as a network reads them, with those `leaves` standardised."""
        standardized = {}
        for leaf in leaves:
            if (moments := self.of(leaf.key)) is not None:
                standardized[leaf.key] = moments(inputs[leaf.key])
        return ChainMap(standardized, cast(Any, inputs)) if standardized else inputs

    def statistics(self, observations: Mapping[str, Tensor], batch: TensorDict) -> list[Tensor]:
        """Sums for `add_statistics`, over the steps of `batch` that were played."""
        columns = {key: observations[key] for key in self._counted}
        if self.return_moments is not None:
            columns["discounted_return"] = batch["discounted_return"]
        if not columns:
            return []
        if (played := batch.get(("collector", "mask"), None)) is not None:
            columns = {key: column[played] for key, column in columns.items()}
        columns = upload(columns, next(self.buffers()).device, pin_memory=False)  # a replay's are on the host
        return [
            moments.sums(column) for moments, column in zip(self._counting(), columns.values(), strict=True)
        ]

    def add_statistics(self, statistics: Sequence[Tensor]) -> None:
        totals: dict[RunningMoments, Tensor] = {}
        for moments, sums in zip(self._counting(), statistics, strict=True):
            totals[moments] = totals[moments] + sums if moments in totals else sums
        for moments, total in totals.items():
            moments.add(total)

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        if self.reward_clip is not None:
            rewards = rewards.clamp(-self.reward_clip, self.reward_clip)
        if self.return_moments is not None:
            rewards = (rewards * self.return_moments.scale).clamp(-CLIP, CLIP)
        return rewards * self._reward_scale

    def scale_value(self, value: Tensor) -> Tensor:
        """A sum of clipped rewards, in the units that the critic predicts."""
        if self.return_moments is not None:
            value = value * self.return_moments.scale
        return value * self._reward_scale

    def unscale_value(self, value: Tensor) -> Tensor:
        if self.return_moments is not None:
            value = value / self.return_moments.scale
        return value / self._reward_scale

    def _counting(self) -> list[RunningMoments]:
        found = [*map(self.of, self._counted), self.return_moments]
        return [moments for moments in found if moments is not None]


def as_networks_see(spaces: Spaces, architecture: Architecture) -> Spaces:
    """With the images marked that the normaliser turns into floats."""
    if not (architecture.normalize_images and spaces.has_images):
        return spaces
    marked = [x for x in built_in_leaves(spaces, architecture) if x.kind == "image"]
    return spaces.with_leaves(
        [dataclasses.replace(x, is_standardized=True) if x in marked else x for x in spaces.leaves]
    )


def built_in_leaves(spaces: Spaces, architecture: Architecture) -> list[Leaf]:
    """Those that the normaliser is for. A user's own encoder or network gets raw observations."""
    if architecture.network != "towers":
        return []
    if architecture.encoder:
        return spaces.leaves_under(architecture.critic_keys, "--critic-keys")
    return spaces.leaves


def _moments_for(leaf: Leaf, architecture: Architecture) -> RunningMoments | None:
    if leaf.kind == "vector" and architecture.normalize:
        return VectorMoments(*leaf.shape, epsilon=architecture.normalize_eps)
    if leaf.kind == "image" and architecture.normalize_images:
        return PixelMoments(Pixels(leaf, architecture.scale_images))
    return None


def _moments_of_returns(architecture: Architecture) -> RunningMoments | None:
    if not architecture.normalize_rewards:
        return None
    return (
        BoundedReturns()
        if architecture.bounds_values
        else RunningMoments(1, epsilon=architecture.normalize_eps)
    )
