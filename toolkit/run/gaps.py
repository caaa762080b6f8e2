"""Mistakes in how a recipe joins its parts, which would otherwise show only as a poor score."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from toolkit.errors import notice
from toolkit.learn import Learner, Replay, Update
from toolkit.parallel import Ranks


def warn_of_gaps(parts: Mapping[str, Any], ranks: Ranks) -> None:
    has_replay = any(isinstance(part, Replay) for part in parts.values())
    if getattr(parts["model"], "standardizer", None) is not None and not has_replay:
        notice("warning: --normalize reaches a loss only through a Replay, and none is tracked.")
    updates = {name: part for name, part in parts.items() if isinstance(part, Update)}
    if not updates:
        return
    small = (part for part in parts.values() if not getattr(part, "bulky", False))
    saved = {
        _memory(leaf) for part in small for leaf in tree_leaves(part.state_dict()) if isinstance(leaf, Tensor)
    }
    trained = {name: set(map(_memory, update._optimizers.parameters())) for name, update in updates.items()}
    for name, update in updates.items():
        if lost := len(trained[name] - saved):
            notice(
                f"warning: {name} trains {lost} parameters that nothing tracked holds, so a resume would "
                "lose them. Track their module too, as in run.track(..., loss=loss)."
            )
        if update._ranks.size != ranks.size:
            notice(f"warning: {name} does not average over the ranks. Give its Update ranks=run.ranks.")
    acting = set(map(_memory, parts["model"].parameters()))
    if not acting & set().union(*trained.values()) and not any(
        isinstance(p, Learner) for p in parts.values()
    ):
        notice("warning: no tracked Update trains the model that acts. Build the loss on agent.policy.")


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
