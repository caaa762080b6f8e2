import ctypes.util
import subprocess
import sys

import pytest
import torch
from PIL import Image

import toolkit
from tests.helpers import collect, small_config
from toolkit.envs import EnvSource
from toolkit.recipes import ppo

pytestmark = pytest.mark.slow


def pooled(**settings):
    return small_config(env_backend="envpool", **settings)


@pytest.mark.parametrize("collector", ["inline", "sync"])
def test_episodes_end_on_their_real_last_observation_and_no_step_is_spent_on_a_reset(collector):
    [collected] = collect(pooled(collector=collector, steps=200, max_episode_steps=20))[1]
    batch, after = collected.batch, collected.batch["next"]
    before, done = batch["observation"], after["done"].squeeze(-1)
    # Every step obeys CartPole's physics, which a step from a last observation to a first would not.
    torch.testing.assert_close(after["observation"][..., ::2], before[..., ::2] + 0.02 * before[..., 1::2])
    assert (after["reward"] == 1).all()
    assert torch.equal(batch["is_init"][:, 1:], after["done"][:, :-1])
    assert before[batch["is_init"].squeeze(-1)].abs().max() <= 0.05
    assert torch.equal(before[:, 1:][~done[:, :-1]], after["observation"][:, :-1][~done[:, :-1]])
    assert (after["observation"][after["terminated"].squeeze(-1)][:, 2].abs() > 0.209).all()
    assert after["truncated"].sum() == sum(episode["length"] == 20 for episode in collected.episodes) > 0
    assert len(before[:, 0].unique(dim=0)) == 4


def test_it_follows_the_seed():
    first, again, other = (collect(pooled(seed=seed))[1][0].batch["observation"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first[:, 0], other[:, 0])


def test_a_run_is_scored_on_gymnasiums_env_without_envpool(tmp_path, monkeypatch):
    result = ppo.train(pooled(env="Pendulum-v1", out=tmp_path))
    monkeypatch.setitem(sys.modules, "envpool", None)
    assert toolkit.evaluate(tmp_path, episodes=2, seed=1) == result.evaluation
    with pytest.raises(toolkit.InputError, match=r"\.\[envpool\]"):
        ppo.train(pooled(out=tmp_path / "other"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("ppo --env toolkit/Catch-v0", "EnvPool has no"),
        ("ppo --env CheetahRan-v1", "CheetahRun-v1"),
        ("ppo --env TicTacToe-v1", "several players"),
        ("ppo --frame-stack 2", "Leave out wrappers"),
        ("ppo --env Pendulum-v1 --env-kwargs g=3.0", "Check --env-kwargs"),
        ("reinforce --ranks 1 --env CartPole-v1", "each env alone"),
    ],
)
def test_what_it_cannot_do_is_refused(cli, flags, message):
    status, _, errors = cli(f"train {flags} --env-backend envpool")
    assert (status, message in errors) == (2, True), errors


def test_check_tries_the_pool_and_a_mistyped_backend_is_refused(cli):
    assert cli("check CartPole-v1 --env-backend envpool")[0] == 0
    assert "EnvPool has no" in cli("check toolkit/Catch-v0 --env-backend envpool")[2]
    with pytest.raises(toolkit.InputError, match="one of gymnasium, envpool"):
        EnvSource("CartPole-v1", env_backend="env-pool")


def test_a_task_that_only_envpool_has_trains_and_is_scored_there(tmp_path):
    config = pooled(env="CheetahRun-v1", max_episode_steps=6, out=tmp_path)
    batch = collect(config)[1][0].batch
    assert batch["next", "truncated"][0].flatten().tolist() == [step == 5 for step in range(8)]
    position, after = batch["observation/position"], batch["next", "observation/position"]
    assert torch.equal(position[:, 1:6], after[:, :5])
    assert not torch.equal(position[:, 6], after[:, 5])
    result = ppo.train(config)
    assert result.evaluation["length_mean"] == 6
    assert toolkit.evaluate(tmp_path, episodes=2, seed=1) == result.evaluation
    assert toolkit.check_env("CheetahRun-v1", env_backend="envpool", max_episode_steps=20).errors == []


def test_a_task_that_only_envpool_has_is_filmed(tmp_path):
    if not ctypes.util.find_library("EGL"):
        pytest.skip("there is no EGL")
    ppo.train(pooled(env="CartpoleBalance-v1", max_episode_steps=2, out=tmp_path))
    command = [sys.executable, "-m", "toolkit", "video", tmp_path, "--to", tmp_path / "pole.gif"]
    subprocess.run(command, check=True)  # a failure ends the process
    assert Image.open(tmp_path / "pole.gif").size[0] > 100
