"""Mistakes in how a recipe joins its parts, which would otherwise show only as a poor score."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from toolkit.errors import InputError, notice
from toolkit.learn import Learner, Replay, Update
from toolkit.parallel import Ranks


def require_no_gaps(parts: Mapping[str, Any], ranks: Ranks) -> None:
    has_replay = any(isinstance(part, Replay) for part in parts.values())
    if getattr(parts["model"], "standardizer", None) is not None and not has_replay:
        raise InputError(
            "--normalize reaches a loss only through a Replay, and none is tracked. Track yours, or use "
            "--no-normalize."
        )
    updates = {name: part for name, part in parts.items() if isinstance(part, Update)}
    if not updates:
        return
    small = (part for part in parts.values() if not getattr(part, "bulky", False))
    saved = [leaf for part in small for leaf in tree_leaves(part.state_dict()) if isinstance(leaf, Tensor)]
    places = set(map(_memory, saved))
    for name, update in updates.items():
        apart = [own for own in update._optimizers.parameters() if _memory(own) not in places]
        if lost := sum(not any(_is_copy(other, own) for other in saved) for own in apart):
            raise InputError(
                f"{name} trains {lost} parameters that nothing tracked holds, so a resume would lose them. "
                "Track their module too, as in run.track(..., loss=loss)."
            )
        if update._ranks.size != ranks.size:
            raise InputError(f"{name} does not average over the ranks. Give its Update ranks=run.ranks.")
    trained = {_memory(own) for update in updates.values() for own in update._optimizers.parameters()}
    acting = set(map(_memory, parts["model"].parameters()))
    has_learner = any(isinstance(part, Learner) for part in parts.values())
    if not (acting & trained or has_learner) and ranks.rank == 0:
        notice("warning: no tracked Update trains the model that acts. Build the loss on agent.policy.")


def _is_copy(saved: Tensor, weight: Tensor) -> bool:
    return saved.shape == weight.shape and saved.to(weight).equal(weight)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
