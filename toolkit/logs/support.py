"""How often a policy picks what a log has hardly tried."""

import torch
from torch import Tensor

_ASKED, _SEARCHED, _NEIGHBOURS = 1_000, 30_000, 50
_EACH = 5  # neighbours for each option, so that a log with many has room to show them all


def untried_share(
    states: Tensor, logged: Tensor, chosen: Tensor, options: int, generator: torch.Generator
) -> float:
    """The first `options` columns of the actions are one-hot codes, and the rest are continuous.

    A choice is untried if none of the most alike steps took it. Any action is, if it lies further from those
    steps' actions than logged actions do.
    """
    rows = torch.randperm(len(states), generator=generator)[:_SEARCHED]
    states, logged, chosen = states[rows], logged[rows], chosen[rows]
    if len(rows) < 2:
        return 1.0
    distances = torch.cdist(states[:_ASKED], states).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(max(_NEIGHBOURS, _EACH * options), len(rows) - 1), largest=False).indices
    nearby = logged[nearest[:, :_NEIGHBOURS]]
    usual, own = ((nearby - side[:_ASKED, None]).norm(dim=-1).amin(1) for side in (logged, chosen))
    taken = torch.zeros_like(distances).scatter_(1, nearest, 1) @ logged[:, :options]
    is_new = ((chosen[:_ASKED, :options] > 0) & (taken == 0)).any(1)
    return float((is_new | (own > 1.5 * usual.quantile(0.9) + 1e-3)).float().mean())
