import importlib
import itertools
import os
import signal

import numpy as np
import pytest
import torch

from tests.helpers import last_checkpoint, rows, small_config, summary
from tests.tiny_envs import Counter, Everything, Faulty
from toolkit.errors import WorkerFailed
from toolkit.recipes import a3c, ppo
from toolkit.run import writer

PPO = {"collector": "inline", "envs": 4, "steps": 8, "minibatch": 16, "epochs": 2}
SEQUENCES = {"envs": 4, "steps": 8, "warm_up": 32, "minibatch": 8, "replay_ratio": 1, "replay_size": 200}
SEQUENCES |= {"sequence": 4, "core_size": 4, "log_every": 0}
slow = pytest.mark.slow


def curve(folder):
    timed = ("wall_s", "fps", "collect_s", "learn_s")
    return [{name: value for name, value in row.items() if name not in timed} for row in rows(folder)]


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("ppo", PPO),
        (
            "ppo",
            PPO | {"env": "Pendulum-v1", "collector": "sync", "workers": 2, "core": "lstm", "sequence": 4},
        ),
        ("ppo", PPO | {"env": Everything, "ignore_keys": ["note"], "steps": 7, "log_every": 100}),
        ("a2c", {"envs": 2, "steps": 8, "ranks": 2, "log_every": 0}),
        ("reinforce", {"envs": 1, "ranks": 1, "stop_at": 999}),
        ("threaded_ac", {"collector": "inline", "envs": 4, "steps": 8, "replay_size": 88, "minibatch": 32}),
        ("reinforce", {"envs": 2, "ranks": 1, "stop_at": 999, "collector": "sync", "workers": 2}),
        ("dqn", SEQUENCES | {"core": "lstm", "n_step": 2, "priority": 0.5, "normalize_rewards": True}),
        ("td3", SEQUENCES | {"core": "gru", "env": "Pendulum-v1", "noise_steps": 3, "compile": "on"}),
        ("ppo", PPO | {"compile": "on"}),
        ("a2c", {"envs": 2, "steps": 8, "log_every": 0, "compile": "on"}),
        pytest.param("ppo", PPO | {"env": "LunarLander-v3"}, marks=slow),
        pytest.param("ppo", PPO | {"env": "Hopper-v5"}, marks=slow),
        pytest.param("ppo", PPO | {"ranks": 2, "envs": 2, "collector": "sync"}, marks=slow),
        pytest.param("reinforce", {"envs": 1, "ranks": 2, "stop_at": 999}, marks=slow),
    ],
)
def test_a_stopped_run_ends_bit_for_bit_where_an_unstopped_one_does(
    tmp_path, monkeypatch, capsys, recipe, settings
):
    module = importlib.import_module(f"toolkit.recipes.{recipe}")
    common = {
        "preset": "none",
        "env": "CartPole-v1",
        "hidden": (8,),
        "device": "cpu",
        "lr_schedule": "linear",
    }
    common |= {"frames": 320, "eval_every": 100, "eval_episodes": 1, "max_episode_steps": 25, "resume": True}

    def train(name):
        module.train(module.Config(out=tmp_path / name, **common | settings))

    train("whole")
    after_batch, batches = writer.Writer.after_batch, itertools.count(1)

    def stop_at_some(self, *arguments):
        if next(batches) in (2, 4):  # the fourth batch is followed by an evaluation, which is cut short
            signal.raise_signal(signal.SIGTERM)
        after_batch(self, *arguments)

    monkeypatch.setattr(writer.Writer, "after_batch", stop_at_some)
    for _ in range(2):
        with pytest.raises(SystemExit):
            train("parts")
    train("parts")
    for key in ("model_state_dict", "optimizer_state_dict"):
        whole, parts = (last_checkpoint(tmp_path / name)[key] for name in ("whole", "parts"))
        torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
    assert "new episodes" not in capsys.readouterr().err


class Unrepeatable(Counter):
    def step(self, action):
        _, *rest = super().step(action)
        return np.random.default_rng().random(1, np.float32), *rest


@pytest.mark.parametrize("settings", [{"env": Unrepeatable}, {"collector": "async"}], ids=["env", "async"])
def test_a_resume_that_cannot_be_exact_says_so_once(tmp_path, capsys, settings):
    for frames in (64, 160):
        ppo.train(small_config(frames=frames, out=tmp_path, resume=True, **settings))
    assert capsys.readouterr().err.count("new episodes") == 1
    assert last_checkpoint(tmp_path)["optimizer_state_dict"]["state"][0]["step"] == 5 * 4


@pytest.mark.parametrize(
    ("collector", "fault"),
    [("async", "exit"), ("server", "raise"), ("a3c", "exit"), pytest.param("sync", "hang", marks=slow)],
)
def test_worker_restarts_carry_a_run_past_a_failure(tmp_path, capsys, collector, fault):
    marker, main = tmp_path / "failed", os.getpid()

    class FailsOnce(Faulty):
        def step(self, action):
            if self.left == 0 and (os.getpid() == main or marker.exists()):
                self.left = np.inf
            elif self.left == 0:
                marker.touch()
            return super().step(action)

    settings = {
        "env": lambda: FailsOnce(fault, 20),
        "worker_restarts": 1,
        "workers": 2,
        "out": tmp_path / "run",
    }
    settings |= {"frames": 320, "env_timeout": 3 if fault == "hang" else 300}
    if collector == "a3c":
        a3c.train(a3c.Config(envs=2, steps=4, log_every=16, **settings))
    else:
        ppo.train(small_config(collector=collector, **settings))
    assert summary(tmp_path / "run")["status"] == "finished"
    assert capsys.readouterr().err.count("Starting the workers anew") == 1


def test_a_hung_inline_env_ends_the_run_with_a_save(tmp_path):
    with pytest.raises(WorkerFailed, match="The env has hung"):
        ppo.train(
            small_config(env=Faulty, env_kwargs={"fault": "hang", "after": 20}, env_timeout=1, out=tmp_path)
        )
    assert last_checkpoint(tmp_path)["frames"] == 64
