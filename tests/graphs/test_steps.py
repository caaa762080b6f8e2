"""Unusual steps: each compiles, or runs eagerly and says why."""

import copy
import functools
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.graphs.fitting import Fit, assert_like_eager, squared_error
from tests.parallel.on_ranks import on_ranks


def errors(fit, batch):
    return (fit.network(batch["x"]) - batch["y"]).square()


def by_a_list_of_tensors(fit, batch):
    return (errors(fit, batch) / torch.tensor([column.abs().max() for column in batch["y"].T])).mean()


def split_at_a_value(fit, batch):
    return errors(fit, batch).tensor_split(1 + (batch["x"][:, 0] > 0).sum()[None])[0].mean()


def guarded(fit, batch):
    if (batch["x"].abs() > 100).any():
        raise ValueError("too large")
    return squared_error(fit, batch)


def with_an_empty_group(weights, lr):
    return torch.optim.AdamW([{"params": list(weights)}, {"params": []}], lr)


def normalized():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def remembering(fit, batch):
    return (fit.network(batch["x"])[0] - batch["y"]).square().mean()


def in_bfloat16(fit, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return squared_error(fit, batch)


@functools.lru_cache(maxsize=4)
def discounts(count):
    return 0.9 ** torch.arange(count)


# The options, and the reason for running eagerly.
STEPS = {
    "a permutation": ({"loss": lambda fit, batch: errors(fit, batch)[torch.randperm(12)[:5]].mean()}, None),
    "random rows": ({"loss": lambda fit, batch: errors(fit, batch)[torch.randint(12, (5,))].mean()}, None),
    "an empty group": ({"optimizer": with_an_empty_group}, None),
    "a batch norm": ({"network": normalized}, None),
    "a lazy layer": ({"network": lambda: nn.Sequential(nn.LazyLinear(2))}, None),
    "an LSTM": ({"network": lambda: nn.LSTM(4, 2), "loss": remembering}, None),
    "autocast": ({"loss": in_bfloat16}, None),
    "a cache": ({"loss": lambda fit, batch: (errors(fit, batch) * discounts(2)).mean()}, None),
    "a guard": ({"loss": guarded}, None),
    "a list of tensors": (
        {"loss": by_a_list_of_tensors},
        r"test_steps.py:\d+ reads a tensor's value, in tensor",
    ),
    "a split": ({"loss": split_at_a_value}, r"test_steps.py:\d+ reads a tensor's value"),
    "a deep copy": (
        {"loss": lambda fit, batch: squared_error(fit, batch) * copy.deepcopy(batch["x"]).abs().mean()},
        r"test_steps.py:\d+ copies a tensor's storage",
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_it_gives_eagers_losses(name, capsys):
    options, reason = STEPS[name]
    assert assert_like_eager(lambda mode: Fit(mode, **options).train(10)).update.compiled == (not reason)
    assert [bool(re.search(reason or "$^", line)) for line in capsys.readouterr().err.splitlines()] == [
        True
    ] * bool(reason)


def test_a_compiled_batch_norm_resumes_to_the_bit():
    whole, resumed = Fit("on", network=normalized).train(20), Fit("on", network=normalized)
    resumed.network.load_state_dict(whole.network.state_dict())
    resumed.update.load_state_dict(copy.deepcopy(whole.update.state_dict()))
    resumed.losses = whole.losses.copy()
    assert resumed.train(10).losses == whole.train(10).losses


def test_a_guard_still_raises():
    fit = Fit("on", lambda fit, batch: guarded(fit, batch.apply(lambda column: column * fit.scale)))
    fit.scale = torch.ones(())
    fit.train(5).scale.fill_(1000)
    with pytest.raises(RuntimeError, match=r"The check at test_steps.py:\d+ failed"):
        fit.train(1)


def test_a_steps_own_error_reaches_the_user(capsys):
    with pytest.raises(KeyError, match="absent"):
        Fit("on", lambda fit, batch: batch["absent"]).train(1)
    assert capsys.readouterr().err == ""


def test_a_step_that_only_one_rank_can_trace_is_eager_on_all():
    def run(ranks):
        loss = by_a_list_of_tensors if ranks.rank else squared_error
        fast, eager = (Fit(mode, loss, ranks=ranks).train(4) for mode in ("on", "off"))
        return fast.update.compiled, fast.losses == eager.losses

    assert on_ranks(2, run) == [(False, True)] * 2


def test_it_trains_eagerly_if_torch_has_moved_a_private_name():
    script = """
import tensordict, torch._dynamo, torchrl.collectors, torchrl.objectives
del torch.utils._python_dispatch.TorchDispatchMode
from tests.graphs.fitting import Fit
assert Fit("on").train(3).losses == Fit("off").train(3).losses
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert f"runs eagerly, because torch {torch.__version__} has moved a name" in done.stderr
