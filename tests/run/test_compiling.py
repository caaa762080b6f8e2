"""What a run shows and does while its update compiles."""

import json
import signal

import pytest
import torch
from tensordict import TensorDict

from tests.helpers import last_checkpoint, make_model, rows, small_config
from toolkit.learn import ReplayMemory, buffers
from toolkit.recipes import a2c, ppo, sac

SAC = {"hidden": (8,), "frames": 96, "warm_up": 32, "replay_size": 40, "replay_ratio": 4, "minibatch": 8}


def weights(folder):
    return last_checkpoint(folder)["model_state_dict"]


def test_it_says_that_it_is_compiling(tmp_path, capsys):
    ppo.train(small_config(compile="on", out=tmp_path))
    assert capsys.readouterr().err.count("Compiling the update...") == 1


def test_an_empty_cache_gives_the_same_bits_as_a_full_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("cold", "warm"):
        ppo.train(small_config(compile="on", out=tmp_path / name))
    torch.testing.assert_close(weights(tmp_path / "cold"), weights(tmp_path / "warm"), atol=0, rtol=0)


@pytest.mark.parametrize("frames_before", [0, 64])
def test_ctrl_c_does_not_wait_for_the_compiler_and_the_resume_is_exact(tmp_path, monkeypatch, frames_before):
    def train(name, **more):
        sac.train(sac.Config(**SAC | more, compile="on", eval_episodes=1, resume=True, out=tmp_path / name))

    def interrupted(*_):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal was held back")

    train("whole")
    if frames_before:
        train("parts", frames=frames_before)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("toolkit.graphs.graph.Program", interrupted)
        train("parts")
    assert json.loads((tmp_path / "parts/summary.json").read_text())["status"] == "interrupted"
    train("parts")
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 1), (2, 5), (7, 2), (7, 11)])
def test_a_replay_memory_is_saved_as_it_was_when_the_rest_was_copied(before, after, monkeypatch):
    memory = ReplayMemory(make_model(small_config())[1], 5, steps=1)

    def add(numbers):
        for number in numbers:
            memory.extend(TensorDict(number=torch.tensor([number]), batch_size=[1]))

    add(range(before))
    expected, read = memory.state_dict(), memory.snapshot()
    add(range(100, 100 + after))
    assert read(None)["written"] == before
    if before:
        assert read(None)["rows"]["number"].tolist() == expected["rows"]["number"].tolist()
    monkeypatch.setattr(buffers, "_MOST_KEPT", 0)  # too much to keep
    add(range(5))
    assert read(None)["written"] == before + after + 5


@pytest.mark.parametrize("more", [{"core": "mlp"}, {"core": "lstm"}, {"core": "mlp", "vectorized": True}])
def test_advantages_are_the_same_inside_a_graph_eagerly_and_outside_the_update(tmp_path, monkeypatch, more):
    settings = {"env": "CartPole-v1", "hidden": (8,), "envs": 3, "steps": 5, "max_episode_steps": 12}
    settings |= {"frames": 90, "eval_episodes": 1, "log_every": 0, "device": "cpu"} | more
    results = []
    for mode, most in (("off", 10**6), ("on", 10**6), ("on", 0)):
        monkeypatch.setattr("toolkit.learn.learner._MOST_WEIGHTS_TO_PREPARE_INSIDE", most)
        out = a2c.train(a2c.Config(**settings, compile=mode, out=tmp_path / f"{mode}{most}")).path
        assert json.loads((out / "summary.json").read_text())["compiled"] == (mode == "on")
        results.append((weights(out), [row["explained_variance"] for row in rows(out)]))
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=1e-4, rtol=1e-4)
