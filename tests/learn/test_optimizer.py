"""`make_optimizer`, against `torch.optim` with clipping."""

import copy

import pytest
import torch
from torch import nn

from toolkit.learn import make_optimizer
from toolkit.recipes import sac

THEIRS = {
    "adam": lambda weights: torch.optim.Adam(weights, 0.1),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.1),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.1, eps=1e-8),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
}


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("name", THEIRS)
def test_it_gives_torchs_weights_with_clipping_and_a_schedule(name, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr("toolkit.learn.optimizer._MOST_AT_ONCE", 0)
        monkeypatch.setattr("toolkit.learn.optimizer._PIECE", 5)
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    optimizer = make_optimizer(
        ours.parameters(), sac.Config(optimizer=name, lr=0.1, lr_end=0.02, max_grad_norm=0.5)
    )
    reference = THEIRS[name](theirs.parameters())
    for step in range(4):
        inputs = torch.randn(8, 3)
        reference.param_groups[0]["lr"] = 0.1 - 0.02 * step
        assert optimizer.schedule(step / 4) == pytest.approx(0.1 - 0.02 * step)
        for network in (ours, theirs):
            network.zero_grad()
            network(inputs).square().sum().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
