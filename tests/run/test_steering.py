"""Stopping a run, changing its envs as it goes, and evaluating it elsewhere."""

import importlib
import itertools
import json

import gymnasium
import pytest
from gymnasium.spaces import Box

import toolkit
from tests.helpers import last_checkpoint, rows, small_config, summary
from tests.tiny_envs import Counter, Shop, TensorShops
from toolkit.recipes import ppo, reinforce

slow = pytest.mark.slow


def train(out, each_batch=None, **settings):
    base = {"env": Shop, "envs": 2, "steps": 3, "frames": 60, "epochs": 1}
    return ppo.train(small_config(**base | settings, out=out), each_batch=each_batch)


def dearer(run):
    run.set_env(price=1.0 + run.epochs)


@pytest.mark.parametrize(
    ("settings", "frames", "status"),
    [
        ({"frames": 90}, 60, "solved"),  # the returns are 3, 6, 9, ..., and a batch has two episodes
        ({"frames": 90, "log_every": 36}, 72, "solved"),
        ({"envs": 20, "frames": 300}, 180, "solved"),  # a row that has enough stands alone
        ({"stop_on": "running", "frames": 90}, 66, "solved"),  # 8.9 after ten batches
        ({"stop_on": "eval", "eval_every": 30, "eval_env_kwargs": {"price": 3}}, 30, "solved"),
        ({"stop_on": "eval", "eval_every": 30}, 60, "finished"),
    ],
)
def test_stop_on_says_which_return_is_read(tmp_path, settings, frames, status):
    result = train(tmp_path, dearer, stop_at=9, **settings)
    assert (result.frames, result.status) == (frames, status)
    assert "eval_return" in rows(tmp_path)[-1]
    assert train(tmp_path, resume=True, stop_at=9, **settings).frames == frames


def test_reinforce_and_stored_runs_keep_the_running_rule(tmp_path):
    train(tmp_path, frames=6)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace('stop_on = "recent"\n', ""))
    assert (ppo.Config.from_file(config).stop_on, reinforce.Config().stop_on) == ("running", "running")


def test_a_time_limit_saves_exits_0_and_starts_anew_on_resume(cli, tmp_path, monkeypatch):
    ticks = itertools.count(0, 10)
    monkeypatch.setattr("toolkit.run.stopping.time", type("Clock", (), {"monotonic": ticks.__next__}))
    flags = "--env CartPole-v1 --collector inline --envs 2 --steps 4 --frames 40 --eval-episodes 1"
    status, output, _ = cli(f"train ppo {flags} --time-limit 35 --out run")
    assert (status, output.split(" in ")[0]) == (0, "Stopped at 24 frames")  # a fourth batch would end at 40
    assert (summary(tmp_path / "run")["status"], last_checkpoint(tmp_path / "run")["frames"]) == (
        "stopped",
        24,
    )
    assert cli("resume run")[1].startswith("Finished at 40")


@pytest.mark.parametrize("settings", [{}, pytest.param({"ranks": 2, "envs": 1}, marks=slow)], ids=str)
def test_each_batch_can_read_log_set_and_stop(tmp_path, settings):
    seen = []

    def each_batch(run):
        seen.append((run.frames, run.recent_return, run.evaluation and run.evaluation["return_mean"]))
        run.log(mine=run.epochs)
        dearer(run)
        if run.epochs == 3:
            run.stop()

    result = train(tmp_path, each_batch, eval_every=12, **settings)
    assert seen == [(6, 3, None), (12, 6, None), (18, 9, 3)]
    assert ([row["mine"] for row in rows(tmp_path)], result.status) == ([1, 2, 3], "stopped")
    train(tmp_path, resume=True, frames=24, **settings)
    assert rows(tmp_path)[-1]["episode_return"] == 12


class Plain:
    n_actions = 2

    def __init__(self):
        self.price = 1.0

    def reset(self):
        return [0.0]

    def step(self, action):
        return [0.0], 3 * self.price, True, {}


def in_sync(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: gymnasium.wrappers.TimeLimit(Shop(), 9)] * num_envs)


def in_torchrl():
    from torchrl.envs import GymWrapper, TransformedEnv

    return TransformedEnv(GymWrapper(Shop(), categorical_action_encoding=True))


REPLAY = {"warm_up": 12, "minibatch": 4, "replay_ratio": 1}
CASES = [
    ("ppo", {"collector": "inline", "wrappers": ["RecordEpisodeStatistics"], "max_episode_steps": 9}),
    ("ppo", {"collector": "inline", "env": Plain}),
    ("ppo", {"collector": "inline", "env": in_sync}),
    ("ppo", {"collector": "async", "workers": 2}),
    ("threaded_ac", {"minibatch": 3}),
    ("reinforce", {"ranks": 1}),
    ("dqn", REPLAY),
    *(
        pytest.param("ppo", {"collector": name, "workers": 2}, marks=slow)
        for name in ("sync", "server", "torchrl")
    ),
    pytest.param("ppo", {"collector": "torchrl", "env": in_torchrl}, marks=slow),
    pytest.param("ppo", {"collector": "ray", "workers": 2}, marks=[slow, pytest.mark.ray]),
    pytest.param("a3c", {"workers": 2, "log_every": 300, "frames": 3000}, marks=slow),
    pytest.param("a2c", {"collector": "inline"}, marks=slow),
    *(
        pytest.param(name, REPLAY | {"env_kwargs": {"actions": Box(-1, 1, (1,))}}, marks=slow)
        for name in ("sac", "td3")
    ),
]


@pytest.mark.parametrize(("recipe", "settings"), CASES, ids=map(str, range(len(CASES))))
def test_set_env_reaches_every_training_env_and_survives_a_resume(tmp_path, recipe, settings):
    module = importlib.import_module(f"toolkit.recipes.{recipe}")
    options = {"env": Shop, "preset": "none", "envs": 2, "steps": 6, "frames": 120, "hidden": (4,)}
    options |= {"eval_episodes": 1, "log_every": 0, "device": "cpu", "out": tmp_path} | settings
    result = module.train(module.Config(**options), each_batch=lambda run: run.set_env(price=5))
    before = len(rows(tmp_path))
    module.train(module.Config(**options | {"frames": result.frames + 12, "resume": True}))
    returns = [row["episode_return"] for row in rows(tmp_path)]
    assert (returns[0], set(returns[before - 1 :]), result.evaluation["return_mean"]) == (3, {15}, 3)


def test_set_env_goes_to_the_users_own_attribute_and_not_to_one_inside_or_around_it(tmp_path):
    class Store(Shop):
        def __init__(self):
            super().__init__()
            self.env, self.total = Shop(), 0

        def step(self, action):
            shown, reward, *rest = super().step(action)
            return shown, reward + self.total, *rest

    train(
        tmp_path,
        lambda run: run.set_env(price=2, total=10),
        env=Store,
        wrappers=["OrderEnforcing"],
        frames=12,
    )
    assert rows(tmp_path)[-1]["episode_return"] == 36


def test_set_env_reaches_an_env_on_the_device(tmp_path):
    train(tmp_path, lambda run: run.set_env(price=100.0), env=TensorShops, collector="device", frames=18)
    assert rows(tmp_path)[0]["episode_return"] < 10 < 200 <= rows(tmp_path)[-1]["episode_return"]


@pytest.mark.parametrize(
    ("values", "message"),
    [({"prise": 2}, "no attribute 'prise'. Did you mean price"), ({"price": len}, "cannot")],
)
def test_set_env_refuses_a_typo_or_what_cannot_be_saved_and_the_run_is_kept(tmp_path, values, message):
    with pytest.raises(toolkit.InputError, match=message):
        train(tmp_path, lambda run: run.set_env(**values))
    assert last_checkpoint(tmp_path)["frames"] == 6


def test_the_evaluation_has_its_own_env_and_arguments_on_top(cli, tmp_path):
    flags = "--env tests.tiny_envs:Counter --env-kwargs length=2 end=truncated"
    flags += " --collector inline --envs 2 --steps 4"
    assert cli(f"train ppo {flags} --frames 8 --eval-env-kwargs length=5 --out a")[0] == 0
    assert [rows(tmp_path / "a")[-1][name] for name in ("episode_return", "eval_return")] == [2, 5]
    for more, score in (("", 5), ("--env-kwargs length=7", 7)):
        assert json.loads(cli(f"eval a --json --trust-code {more}")[1])["return_mean"] == score


def test_an_evaluation_env_is_code_and_must_fit(tmp_path):
    result = train(tmp_path / "a", env=Counter, eval_env="tests.tiny_envs:Shop", eval_env_kwargs={"price": 2})
    assert (
        result.evaluation["return_mean"] == toolkit.evaluate(result.path, trust_code=True)["return_mean"] == 6
    )
    with pytest.raises(toolkit.InputError, match=r"tiny_envs:Shop.*would be imported"):
        toolkit.evaluate(result.path)
    for wrong, message in (
        ({"eval_env": "CartPole-v1"}, "but training's has"),
        ({"eval_env_kwargs": {"x": 1}}, "--eval-env-kwargs"),
    ):
        with pytest.raises(toolkit.InputError, match=message):
            train(tmp_path / "b", **wrong)
    assert not (tmp_path / "b").exists()
