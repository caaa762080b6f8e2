"""How often a policy picks what a log has hardly tried."""

import torch
from torch import Tensor

_ASKED, _SEARCHED, _NEIGHBOURS = 1_000, 30_000, 50


def untried_share(states: Tensor, logged: Tensor, chosen: Tensor, generator: torch.Generator) -> float:
    """An action is untried if it lies further from those of the most alike steps than logged actions do.

    For a discrete one, that is if none of those steps took it.
    """
    rows = torch.randperm(len(states), generator=generator)[:_SEARCHED]
    states, logged, chosen = states[rows], logged[rows], chosen[rows]
    if len(rows) < 2:
        return 1.0
    distances = torch.cdist(states[:_ASKED], states).fill_diagonal_(torch.inf)
    nearby = logged[distances.topk(min(_NEIGHBOURS, len(rows) - 1), largest=False).indices]
    usual, own = ((nearby - side[:_ASKED, None]).norm(dim=-1).amin(1) for side in (logged, chosen))
    return float((own > 1.5 * usual.quantile(0.9) + 1e-3).float().mean())
