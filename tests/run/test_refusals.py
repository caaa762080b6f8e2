"""Ordinary input works, and a refusal names its true cause."""

import datetime
import resource
import subprocess
import sys

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box

import toolkit
from tests.helpers import last_checkpoint, small_config
from tests.tiny_envs import Counter
from tests.tiny_teams import Relay
from toolkit import InputError
from toolkit.errors import notice
from toolkit.recipes import dqn, mappo, ppo, sac

TEAM = {
    "preset": "none",
    "collector": "inline",
    "envs": 1,
    "steps": 8,
    "frames": 8,
    "epochs": 1,
    "eval_episodes": 1,
}


def dated(start):
    assert type(start) in (datetime.date, datetime.datetime)
    return Counter()


@pytest.mark.parametrize("start", ["2024-01-31", "2024-01-31T09:30:00+01:00"])
def test_a_date_in_a_config_resumes_and_cannot_change(start, cli, tmp_path):
    (tmp_path / "c.toml").write_text(f'env = "{__name__}:dated"\n[env_kwargs]\nstart = {start}\n')
    flags = "--config c.toml --collector inline --envs 1 --steps 8 --frames 8 --eval-episodes 1"
    assert cli(f"train ppo {flags} --out run")[0] == cli("resume run --trust-code --frames 16")[0] == 0
    assert list(last_checkpoint(tmp_path / "run")["config"]["env_kwargs"]["start"].values()) == [start]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("resume run --envs 2", "--envs cannot change on resume"),
        ("sweep ppo --out study --trials 2", "--trials counts"),
    ],
)
def test_a_command_names_the_cause(line, message, cli):
    ppo.train(small_config(out="run"))
    status, _, errors = cli(line)
    assert (status, message in errors) == (2, True), errors


def test_a_folder_that_cannot_be_written_is_named(cli, monkeypatch):
    ppo.train(small_config(out="run"))
    monkeypatch.setattr("toolkit.store.folder.os.access", lambda *_: False)  # modes do not bind root
    assert cli("resume run --frames 256")[::2] == (
        2,
        "error: run cannot be written to. Name another folder with --out.\n",
    )


def test_windows_gets_one_line(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        status, _, errors = cli("train ppo")
    assert (status, errors.count("\n"), "WSL" in errors) == (2, 1, True)


def test_an_envs_text_does_not_reach_the_terminal_as_commands(tmp_path, capsys):
    class Loud(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"\x1b[2Jcost\nScore: 500": 1.0}

    shown = str(ppo.train(small_config(env=Loud, out=tmp_path)))
    notice("\x1b[2J")
    assert "\x1b" not in shown + str(toolkit.check_env(Loud)) + capsys.readouterr().err
    assert shown.count("\nScore") == 1


def test_the_largest_float_as_a_bound_is_no_bound(tmp_path):
    def wide():
        return Counter(actions=Box(-np.finfo("f").max, np.finfo("f").max, (1,)))

    with pytest.raises(InputError, match="finite bounds"):
        sac.train(sac.Config(env=wide, out=tmp_path))
    assert abs(ppo.train(small_config(env=wide, out=tmp_path)).policy.act([0])[0]) < 1


def test_a_limit_on_the_address_space_counts_as_memory(tmp_path, monkeypatch):
    limit = psutil.Process().memory_info().vms + 2**30
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    with pytest.raises(InputError, match="Lower --replay-size"):
        dqn.train(dqn.Config(replay_size=10**8, out=tmp_path))


def test_a_central_critic_of_many_agents_is_refused_by_its_size(tmp_path, monkeypatch):
    class Crowd(Relay):
        possible_agents = tuple(f"runner_{index}" for index in range(500))

    monkeypatch.setattr("toolkit.memory_limit.usable_memory", lambda: 2**30)
    with pytest.raises(InputError, match=r"500 agents would need.*--critic local"):
        mappo.train(mappo.Config(**TEAM | {"steps": 128}, env=Crowd, out=tmp_path))


class KeepsState(Relay):
    state = {"round": 1}  # noqa: RUF012


class LosesState(Relay):
    def state(self):
        return np.float32([1 / (self.time - 2)])


class PaysLate(Relay):
    def step(self, actions):
        shown, rewards, *rest = super().step(actions)
        return shown, rewards | {"runner_0": 10} if self.time == 4 else rewards, *rest


@pytest.mark.parametrize("env", [KeepsState, "classic/rps-v2"])
def test_a_team_trains(env, tmp_path):
    assert mappo.train(mappo.Config(**TEAM, env=env, out=tmp_path)).status == "finished"


@pytest.mark.parametrize(
    ("env", "message"), [(LosesState, "--critic local"), (PaysLate, "paid 10 after it had left")]
)
def test_a_team_is_refused_with_the_way_out(env, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mappo.train(mappo.Config(**TEAM, env=env, out=tmp_path))


def test_check_shows_the_network_that_mappo_builds():
    assert f"out_features={mappo.Config(env=Relay).hidden[0]}" in str(toolkit.check_env(Relay))


def test_an_env_that_draws_only_for_a_person_gets_a_video_of_its_observations(tmp_path):
    class ForPeople(Counter):
        metadata = {"render_modes": ["human"]}  # noqa: RUF012

        def __init__(self, render_mode=None):
            assert render_mode in (None, "human")
            super().__init__()

    result = ppo.train(small_config(env=ForPeople, out=tmp_path / "run"))
    assert toolkit.record_video(result, tmp_path / "v.gif").stat().st_size


def test_a_vector_reward_under_a_named_wrapper_names_the_place_for_it(tmp_path):
    def two_rewards():
        return gymnasium.wrappers.TransformReward(Counter(), lambda reward: np.float32([reward, 1]))

    summed = [lambda env: gymnasium.wrappers.TransformReward(env, sum)]
    with pytest.raises(InputError, match="not in --wrappers"):
        ppo.train(small_config(env=two_rewards, wrappers=summed, out=tmp_path))


@pytest.mark.slow
def test_a_script_with_no_guard_runs_once_with_an_async_vector_env(tmp_path):
    (tmp_path / "script.py").write_text("""
import os
print("started", flush=True)
if os.path.exists("run"):
    os._exit(1)
import gymnasium
from toolkit.recipes import ppo
make = lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs, "async")
ppo.train(ppo.Config(env=make, collector="inline", envs=1, steps=8, frames=8, eval_episodes=1, out="run"))
""")
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (done.stdout + done.stderr).count("started") == 1
