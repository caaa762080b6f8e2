"""For a critic that gives the chances of evenly spaced returns, its atoms."""

import torch
from torch import Tensor


def onto_atoms(returns: Tensor, chances: Tensor, atoms: Tensor) -> Tensor:
    """The chances of `atoms`, from those of any `returns`. The last dimension of each is as long as `atoms`.

    A return between two atoms is shared by them, so the mean is kept. One beyond them goes to the nearest.
    """
    last = len(atoms) - 1
    places = ((returns - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    below = places.clamp(max=last - 1).long()
    upper = chances * (places - below)
    return torch.zeros_like(chances).scatter_add(-1, below, chances - upper).scatter_add(-1, below + 1, upper)
