"""Mistakes in how a recipe joins its parts, which would otherwise show only as a poor score."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from toolkit.errors import InputError, notice
from toolkit.learn import Update
from toolkit.models import TensorDictAgent
from toolkit.parallel import Ranks


def with_companions(parts: dict[str, Any]) -> dict[str, Any]:
    """With what each update needs saved beside it, under names that no keyword can take."""
    found = dict(parts)
    for name, part in parts.items():
        if isinstance(part, Update):
            found |= {f"{name}.{own}": companion for own, companion in part.saved_beside().items()}
    return found


class NormalizerCheck:
    """What the flags ask of an agent's normaliser must reach its loss too."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._agent = parts["model"]
        self._updates = [part for part in parts.values() if isinstance(part, Update)]

    def after_batch(self) -> None:
        agent = self._agent
        if not isinstance(agent, TensorDictAgent) or not any(own.has_stepped for own in self._updates):
            return
        if agent.normalizer.changes_observations and not agent.has_normalized:
            raise InputError(
                "Standardised observations reach a loss only through a Replay, add_values or "
                "agent.normalized, and the update used none of them. Use one, or --no-normalize."
            )
        if agent.normalizer.changes_rewards and not agent.has_scaled_rewards:
            raise InputError(
                "Scaled rewards reach a loss only through a Replay, add_values or agent.scale_rewards. Use "
                "one, or --no-normalize-rewards with no --reward-clip or --reward-scale."
            )


def check_wiring(parts: Mapping[str, Any], ranks: Ranks) -> None:
    updates = {name: part for name, part in parts.items() if isinstance(part, Update)}
    if not updates:
        return
    small = (part for part in parts.values() if not getattr(part, "bulky", False))
    saved = [leaf for part in small for leaf in tree_leaves(part.state_dict()) if isinstance(leaf, Tensor)]
    places = set(map(_memory, saved))
    for name, update in updates.items():
        apart = [own for own in update.trained_parameters() if _memory(own) not in places]
        if lost := sum(not any(_is_copy(other, own) for other in saved) for own in apart):
            raise InputError(
                f"{name} trains {lost} parameters that nothing tracked holds, so a resume would lose them. "
                "Track their module too, as in run.track(..., loss=loss)."
            )
        update.require_ranks(ranks.size, name)
    trained = {_memory(own) for update in updates.values() for own in update.trained_parameters()}
    acting = set(map(_memory, parts["model"].parameters()))
    if not acting & trained and ranks.rank == 0:
        notice("warning: no tracked Update trains the model that acts. Build the loss on agent.policy.")


def _is_copy(saved: Tensor, weight: Tensor) -> bool:
    return saved.shape == weight.shape and saved.to(weight).equal(weight)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
