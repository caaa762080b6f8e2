import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, small_config
from tests.tiny_envs import Match
from toolkit import InputError
from toolkit.recipes import ppo

NETWORKS = """
from torch import nn

def encoder(space):
    return nn.Linear(space.shape[0], 5)

class Network(nn.Module):
    def __init__(self, space, outputs):
        super().__init__()
        self.actor, self.critic = nn.Linear(space.shape[0], outputs), nn.Linear(space.shape[0], 1)

    def forward(self, observation):
        return self.actor(observation), self.critic(observation)
"""


@pytest.mark.parametrize(("flag", "name"), [("encoder", "encoder"), ("network", "Network")])
def test_named_code_trains_in_workers_and_is_imported_only_on_request(tmp_path, flag, name):
    (tmp_path / "nets.py").write_text(NETWORKS)
    code, run = {flag: f"{tmp_path}/nets.py:{name}"}, tmp_path / "run"
    ppo.train(small_config(env=Match, collector="async", frames=1000, lr=0.03, out=run, **code))
    with pytest.raises(InputError, match=f"--{flag}, or pass --trust-code"):
        toolkit.load_policy(run)
    for policy in (toolkit.load_policy(run, trust_code=True), toolkit.load_policy(run, **code)):
        assert [policy.act([-1]), policy.act([1])] == [-1, 0]


def test_a_python_encoder_must_be_given_again(tmp_path):
    def encoder(space):
        return torch.nn.Linear(space.shape[0], 3)

    result = ppo.train(small_config(encoder=encoder, out=tmp_path))
    with pytest.raises(InputError, match="encoder was a Python object"):
        toolkit.load_policy(tmp_path)
    assert toolkit.evaluate(tmp_path, encoder=encoder, episodes=2, seed=1) == result.evaluation
    with pytest.raises(InputError, match=r"must return outputs \(batch, 2\)"):
        ppo.train(small_config(network=lambda space, outputs: torch.nn.Identity(), out=tmp_path / "b"))


def test_init_from_loads_what_fits_and_reports_the_rest(tmp_path, capsys):
    ppo.train(small_config(out=tmp_path / "a", hidden=(8, 8)))
    ppo.train(small_config(out=tmp_path / "b", hidden=(8, 4), init_from=tmp_path / "a", lr=0, seed=2))
    first, second = (last_checkpoint(tmp_path / name)["model_state_dict"] for name in "ab")
    assert torch.equal(first["network.actor.0.weight"], second["network.actor.0.weight"])
    loaded, skipped = (line for line in capsys.readouterr().err.splitlines() if "oaded" in line)
    assert ("network.actor.0" in loaded, "network.actor.2" in skipped) == (True, True)
