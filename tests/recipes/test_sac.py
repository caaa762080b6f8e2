import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import toolkit
from tests.helpers import last_checkpoint, rows, start_training, summary
from tests.tiny_envs import Counter, Everything
from toolkit.recipes import sac

slow = pytest.mark.slow
SMALL = {"preset": "none", "hidden": (16,), "envs": 2, "steps": 8, "minibatch": 32, "replay_ratio": 16}
SMALL |= {"warm_up": 32, "replay_size": 200, "eval_episodes": 1, "log_every": 0, "device": "cpu"}


class Thermostat(gymnasium.Env):
    """One step, with bounds far from [-1, 1]. The best action is 28."""

    observation_space, action_space = Dict(now=Box(0, 1, (1,))), Box(5, 35, (1,))

    def reset(self, *, seed=None, options=None):
        return {"now": np.float32([0])}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"now": np.float32([0])}, -float(abs(action[0] - 28)) / 10, True, False, {}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"collector": "async", "compile": "on"}, marks=slow),
        pytest.param({"ranks": 2, "frames": 1200}, marks=slow),
        pytest.param({"device": "cuda", "compile": "on", "cuda_graphs": True}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_it_learns_an_action_in_its_own_bounds(tmp_path, settings):
    options = {
        "env": Thermostat,
        "frames": 600,
        "lr": 0.005,
        "warm_up": 160,
        "replay_size": 2000,
        "replay_ratio": 32,
        "temperature": 0.1,
        "out": tmp_path,
    }
    sac.train(sac.Config(**SMALL | options | settings))
    assert toolkit.load_policy(tmp_path).act({"now": [0]})[0] == pytest.approx(28, abs=2)
    assert summary(tmp_path)["compiled"] == ("compile" in settings)


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2)])
def test_a_time_limit_bootstraps_and_an_end_does_not(tmp_path, monkeypatch, end, value):
    """Each step pays 1, so with gamma 0.5 an endless task is worth 2."""

    class Still(Counter):
        def step(self, action):
            shown, *rest = super().step(action)
            return shown * 0, *rest

    losses, build = [], sac.SACLoss
    monkeypatch.setattr(sac, "SACLoss", lambda *a, **k: losses.append(build(*a, **k)) or losses[0])
    options = {"gamma": 0.5, "tau": 0.5, "lr": 0.02, "temperature": 1e-6, "frames": 240, "out": tmp_path}
    sac.train(sac.Config(env=lambda: Still(1, end, Box(-1, 1, (1,))), **SMALL | options))
    with losses[0].qvalue_network_params[0].to_module(losses[0].qvalue_network):
        learnt = losses[0].qvalue_network(observation=torch.zeros(1, 1), action=torch.zeros(1, 1))[-1]
    assert learnt.item() == pytest.approx(value, abs=0.15)


def test_the_warm_up_is_uniform_and_the_replay_ratio_holds(tmp_path):
    options = {"frames": 400, "warm_up": 320, "replay_size": 400, "replay_ratio": 3, "out": tmp_path}
    sac.train(sac.Config(env=Thermostat, **SMALL | options))
    saved = last_checkpoint(tmp_path)
    counts = saved["tracked"]["replay"]["rows"]["action"][:320].histc(4, 5, 35)
    assert counts.tolist() == pytest.approx([80] * 4, abs=25)
    assert saved["optimizer_state_dict"]["state"][0]["step"] == 80 * 3 // 32


def test_steps_that_a_vector_env_spends_on_resetting_stay_out_of_the_replay(tmp_path):
    def make(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: Counter(actions=Box(-1, 1, (1,)))] * num_envs)

    sac.train(sac.Config(env=make, frames=48, out=tmp_path, **SMALL))
    kept = last_checkpoint(tmp_path)["tracked"]["replay"]["rows"]
    assert (kept["next"]["observation"] - kept["observation"]).flatten().tolist() == [1] * 48


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: Counter(actions=Box(-np.inf, 1, (1,))), Everything])
def test_other_actions_are_refused_before_training(tmp_path, env):
    with pytest.raises(toolkit.InputError, match=r"finite bounds.*ppo"):
        sac.train(
            sac.Config(env=env, ignore_keys=["note"] * (env is Everything), out=tmp_path / "a", **SMALL)
        )
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_its_run_opens_and_exports_with_no_code_named(cli, tmp_path, suffix, curves):
    sac.train(sac.Config(frames=64, out=tmp_path / "run", **SMALL))
    assert cli("resume run --frames 96")[0] == cli("eval run --sample --episodes 1")[0] == 0
    status, output, errors = cli(f"export run --to policy.{suffix}")
    assert (status, "agrees with the policy" in output) == (0, True), errors


@pytest.mark.parametrize(
    "more", ["", pytest.param("--compile on", marks=slow), pytest.param("--ranks 2", marks=slow)]
)
def test_a_killed_run_ends_where_an_unbroken_one_does(cli, tmp_path, more):
    flags = "sac --hidden 8 --frames 1600 --warm-up 32 --replay-size 100 --replay-ratio 3 --minibatch 20"
    flags += f" --save-every 32 --log-every 32 --eval-episodes 1 --device cpu {more}"
    process, _ = start_training(flags, tmp_path / "parts")
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert 0 < last_checkpoint(tmp_path / "parts")["frames"] < 1600
    assert cli("resume parts")[0] == cli(f"train {flags} --out whole")[0] == 0
    parts, whole = (last_checkpoint(tmp_path / name) for name in ("parts", "whole"))
    for saved in (parts, whole):
        saved["tracked"]["loss"] = {k: v for k, v in saved["tracked"]["loss"].items() if torch.is_tensor(v)}
        del saved["tracked"]["metrics"]
    for key in ("model_state_dict", "optimizer_state_dict", "tracked"):
        torch.testing.assert_close(parts[key], whole[key], atol=0, rtol=0)
    assert [row.get("loss_qvalue") for row in rows(tmp_path / "parts")] == [
        row.get("loss_qvalue") for row in rows(tmp_path / "whole")
    ]
