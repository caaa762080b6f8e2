"""Every recipe and collector on a pretend GPU, and the choice that `--device auto` makes."""

import functools
import importlib
import json

import pytest
import torch

from tests.helpers import random_decisions, small_config
from tests.pretend_gpu import WrongDevice, on_pretend_gpu, pretend_gpu
from tests.tiny_teams import Relay
from toolkit.parallel.processes import Children
from toolkit.recipes import ppo, sac
from toolkit.run import Run

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real card is tested instead")
SMALL = {"preset": "none", "device": "cuda", "pin_memory": True, "hidden": (4,)}
SMALL |= {"env": "Pendulum-v1", "envs": 2, "max_episode_steps": 5, "frames": 16, "eval_episodes": 1}
PPO = {"steps": 8, "minibatch": 8, "epochs": 1, "collector": "inline"}
SAC = {"steps": 4, "minibatch": 4, "replay_ratio": 1, "warm_up": 8, "replay_size": 32}
ROOMS = {"env": "toolkit/Navigation-v0", "network": "siamese", "hidden": (2, 2, 2), "normalize": False}
CASES = {
    **{f"ppo {name}": PPO | {"collector": name} for name in ("inline", "sync", "async", "server", "torchrl")},
    "ppo device": PPO | ROOMS | {"collector": "device"},
    "ppo image": PPO | {"env": "toolkit/Catch-v0"},
    "ppo masked": PPO | {"env": "Taxi-v4"},
    "ppo lstm": PPO | {"core": "lstm", "sequence": 4},
    **{f"sac {name}": SAC | {"collector": name} for name in ("inline", "async", "server")},
    "sac quantiles": SAC | {"quantiles": 3, "noise_steps": 2, "n_step": 2, "priority": 0.5},
    "sac masked": SAC | {"env": "Taxi-v4"},
    "td3": SAC | {"noise_steps": 2, "priority": 0.5},
    "dqn": SAC | {"env": "Taxi-v4", "target_every": 8},
    "bc": {"steps": 4, "minibatch": 4},
    "a2c gae": {"steps": 4},
    "a2c monte-carlo": {"returns": "monte-carlo"},
    "reinforce": {"env": "CartPole-v1", "ranks": 1},
    "threaded_ac": {"steps": 4, "replay_size": 32, "minibatch": 8},
    "mappo": PPO | {"env": Relay, "core": "gru", "sequence": 4},
    "mappo async": PPO | {"env": "mpe2.simple_tag_v3:parallel_env", "collector": "async"},
    "a3c": ROOMS | {"steps": 4, "workers": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_no_tensor_is_on_the_wrong_device_in_a_run_or_its_resume(case, tmp_path, monkeypatch):
    recipe, start = importlib.import_module(f"toolkit.recipes.{case.split()[0]}"), Children.start
    monkeypatch.setattr(
        Children,
        "start",
        lambda own, target, jobs: start(own, functools.partial(on_pretend_gpu, target), jobs),
    )
    monkeypatch.setattr("toolkit.models.tensordict_acting._MOST_TRACES", 0)  # a trace sees the real device
    data = {"data": random_decisions(SMALL, tmp_path / "data.npz")} if case == "bc" else {}
    with pretend_gpu():
        for more in ({}, {"frames": 64, "resume": True}):
            result = recipe.train(recipe.Config(**SMALL | CASES[case] | data | more, out=tmp_path))
    assert result.frames >= 64
    assert json.loads((tmp_path / "summary.json").read_text())["hardware"]["device"] == "cuda:0"


def test_a_tensor_that_is_left_behind_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.run.run.upload", lambda batch, *_: batch)
    with pretend_gpu(), pytest.raises(WrongDevice):
        ppo.train(ppo.Config(**SMALL | PPO, out=tmp_path))


@pytest.mark.parametrize(
    ("config", "chosen"),
    [
        (lambda: ppo.Config(env="LunarLander-v3"), "cpu"),
        (lambda: sac.Config(), "cpu"),
        (lambda: sac.Config(preset="none"), "cuda"),
        (lambda: ppo.Config(device="cuda"), "cuda"),
        (lambda: ppo.Config(hidden=(512, 512)), "cuda"),
        (lambda: small_config(env="toolkit/Catch-v0", device="auto"), "cuda"),
        (lambda: small_config(encoder=torch.nn.Identity, device="auto"), "cuda"),
    ],
)
def test_auto_takes_the_gpu_unless_the_work_is_small(config, chosen, capsys):
    with pretend_gpu():
        assert Run(config()).device.type == chosen
    assert ("--device cuda overrides" in capsys.readouterr().err) == (chosen == "cpu")
