import numpy as np
import pytest
import torch
from torch import nn

import toolkit
from tests.helpers import contents, last_checkpoint


class Walker(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.critic = (
            nn.Sequential(
                nn.Linear(24, 192),
                nn.LeakyReLU(0.1),
                nn.Linear(192, 192),
                nn.LeakyReLU(0.1),
                nn.Linear(192, n),
            )
            for n in (4, 1)
        )
        self.logstd = nn.Parameter(torch.tensor([-40.0]))


@pytest.fixture
def walker(tmp_path):
    model = Walker()
    addresses = [id(parameter) for parameter in model.parameters()]
    state = {
        id(p): {"step": 9, "square_avg": p.detach().square() + 1} for p in reversed(list(model.parameters()))
    }
    optimizer = {
        "state": state,
        "param_groups": [{"lr": 1e-4, "alpha": 0.99, "eps": 1e-8, "params": addresses}],
    }
    data = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer, "epochs": 755}
    torch.save(data, tmp_path / "walker.pt", _use_new_zipfile_serialization=False)
    return model


def test_a_walker_acts_as_it_did_and_keeps_its_optimiser(cli, walker, tmp_path):
    assert cli("import walker.pt --out run")[:2] == (0, "Run: run\n")
    policy, observation = toolkit.load_policy("run", seed=0), torch.randn(24)
    with torch.no_grad():
        np.testing.assert_allclose(
            policy.act(observation.numpy()), walker.mean(observation).tanh(), atol=1e-6
        )
        assert policy.value(observation.numpy()) == pytest.approx(
            100 * walker.critic(observation).item(), abs=1e-3
        )
    spread = np.std([policy.act(np.zeros(24), sample=True) for _ in range(500)], axis=0)
    np.testing.assert_allclose(spread, np.exp(0.05 * -40), rtol=0.15)
    checkpoint = last_checkpoint(tmp_path / "run")
    assert checkpoint["epochs"] == 755
    for index, weight in enumerate(checkpoint["model_state_dict"].values()):
        torch.testing.assert_close(
            checkpoint["optimizer_state_dict"]["state"][index]["square_avg"], weight.square() + 1
        )
    before = contents(tmp_path)
    assert cli("import walker.pt --out run")[0] == 2
    assert cli("eval run --episodes 1 --max-episode-steps 5")[0] == 0
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.usefixtures("walker")
def test_a_walker_resumes(cli, tmp_path):
    cli("import walker.pt --out run")
    assert cli("resume run --frames 1 --eval-episodes 1")[0] == 0
    checkpoint = last_checkpoint(tmp_path / "run")
    assert (checkpoint["epochs"], checkpoint["optimizer_state_dict"]["state"][0]["step"]) == (756, 9 + 3130)


def test_an_unknown_layout_lists_what_was_found_and_what_is_supported(cli, tmp_path):
    torch.save(nn.Linear(2, 3).state_dict(), tmp_path / "other.pt")
    status, _, errors = cli("import other.pt --out run")
    assert status == 2
    assert (
        "It holds weight [3, 2], bias [3]. Supported: a Stable-Baselines3 .zip; walker.pt (logstd [1]"
        in errors
    )
    assert not (tmp_path / "run").exists()
