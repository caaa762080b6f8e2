import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, rows, small_config, summary
from tests.tiny_envs import Match
from toolkit.recipes import ppo


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("collector", ["inline", "sync", "async", "server"])
@pytest.mark.parametrize("continuous", [False, True])
def test_it_learns_a_known_answer(tmp_path, collector, continuous, device):
    settings = {"collector": collector, "device": device, "frames": 1000, "lr": 0.01}
    ppo.train(small_config(env=Match, env_kwargs={"continuous": continuous}, out=tmp_path, **settings))
    assert rows(tmp_path)[0]["episode_return"] < 0.8 < rows(tmp_path)[-1]["episode_return"]
    assert toolkit.evaluate(tmp_path, env=Match)["success"] == 1


def trained(out, **settings):
    ppo.train(small_config(**{"out": out, "frames": 64, "lr": 0.05} | settings))
    return last_checkpoint(out)["model_state_dict"]["network.actor.0.weight"]


def test_the_first_ratio_is_one_without_lag(tmp_path):
    trained(tmp_path, epochs=1, minibatch=32, normalize=False)
    assert [row["kl"] for row in rows(tmp_path)] == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("order", [("on", "off"), ("off", "on")])
@pytest.mark.slow
def test_a_checkpoint_from_either_path_resumes_on_the_other(tmp_path, order):
    for frames, mode in zip((64, 128), order, strict=True):
        mixed = trained(tmp_path / "mixed", compile=mode, frames=frames, resume=True)
        eager = trained(tmp_path / "eager", compile="off", frames=frames, resume=True)
        assert summary(tmp_path / "mixed")["compiled"] == (mode == "on")
    torch.testing.assert_close(mixed, eager, atol=1e-4, rtol=1e-3)


@pytest.mark.cuda
def test_a_gpu_run_resumes_on_a_cpu(tmp_path):
    trained(tmp_path, device="cuda")
    trained(tmp_path, device="cpu", resume=True, frames=128)
    assert summary(tmp_path)["frames"] == 128


@pytest.mark.slow
def test_the_demo_solves_cartpole_on_the_compiled_path(tmp_path):
    assert ppo.train(ppo.Config(out=tmp_path)).evaluation["return_mean"] >= 475
    assert summary(tmp_path)["compiled"]
    assert not toolkit.diagnose(tmp_path).findings
