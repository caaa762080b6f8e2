"""Each finding is provoked by real training, and its advice is followed."""

import importlib
import json
import re

import numpy as np
import pytest

import toolkit
from tests.diagnosis.ailing_envs import Aim, Echo, Ledge, Lock, Lure, Recall, SwitchedCorridor
from tests.helpers import contents, rows, summary
from tests.tiny_envs import Costly
from tests.tiny_games import in_turns
from tests.tiny_teams import twice
from toolkit.cli.recipes import recipe_sources
from toolkit.diagnosis import Diagnosis
from toolkit.diagnosis.findings import CHECKS

QUICK = {"preset": "none", "device": "cpu", "eval_every": 0, "eval_episodes": 30, "hidden": (16,)}
OF_RECIPE = {
    "ppo": {"collector": "inline", "envs": 8, "steps": 32, "epochs": 4, "frames": 8_000, "lr": 3e-3},
    "dqn": {"frames": 4_000, "log_every": 200, "replay_ratio": 32, "minibatch": 32, "target_every": 32},
    "td3": {"frames": 2_000, "log_every": 100, "replay_ratio": 16, "minibatch": 32, "gamma": 0.5},
}
ENDLESS = {"env_kwargs": {"limit": None}, "envs": 1, "steps": 256, "eval_max_episode_steps": 10}
# The finding, the recipe, the env, the settings that provoke it, and a score that only the cure reaches.
CASES = [
    ("no_episode_ends", "ppo", Echo, ENDLESS, None),
    (
        "values_grow_without_end",
        "dqn",
        Echo,
        {
            "gamma": 1.0,
            "frames": 8_000,
            "normalize_rewards": False,
            "layer_norm": False,
            "lr": 3e-3,
            "lr_schedule": "constant",
        },
        None,
    ),
    ("greedy_policy_loops", "ppo", SwitchedCorridor, {}, -20),
    ("actions_stuck_on_a_bound", "td3", Aim, {"lr": 0.5}, -4),
    ("horizon_too_short", "ppo", Lure, {"gamma": 0.8, "frames": 20_000}, 0.9),
    ("entropy_collapsed", "ppo", Lock, {"lr": 0.3, "frames": 12_000, "epochs": 10}, 0.9),
    ("critic_explains_nothing", "ppo", Recall, {"frames": 12_000}, 0.9),
    (
        "no_better_than_random",
        "ppo",
        Aim,
        {"lr": 1e-8, "log_std": 0, "eval_sample": True, "epochs": 10, "frames": 16_000},
        -5,
    ),
    ("horizon_too_short", "ppo", "CartPole-v1", {"gamma": 0.1}, 100),
    ("still_improving", "ppo", Echo, {"lr": 3e-4, "lr_schedule": "constant", "eval_sample": True}, 8.5),
]


def train(recipe, env, out, **settings):
    module = importlib.import_module(f"toolkit.recipes.{recipe}")
    return module.train(module.Config(**QUICK | OF_RECIPE[recipe] | settings, env=env, out=out))


def names(run):
    return [finding["name"] for finding in toolkit.diagnose(run).findings]


def score(result):
    return result.evaluation["return_mean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "env", "settings", "good"), CASES, ids=[case[0] for case in CASES]
)
def test_the_flags_that_it_advises_cure_it(tmp_path, name, recipe, env, settings, good):
    ill = train(recipe, env, tmp_path / "ill", **settings)
    assert names(ill)[:1] == [name]
    first = toolkit.diagnose(ill).findings[0]
    assert f"Finding: {first['evidence']} {first['advice']}" in str(ill)
    cured = train(recipe, env, tmp_path / "cured", **settings | first["settings"])
    if good is not None:
        assert score(ill) < good < score(cured)
    assert name == "still_improving" or name not in names(cured)


def test_frozen_observations_are_found_and_reading_changes_nothing(cli, tmp_path):
    train("ppo", Echo, tmp_path / "ill", env_kwargs={"is_frozen": True}, frames=2_000)
    before = contents(tmp_path)
    status, output, _ = cli("diagnose ill --json")
    first = json.loads(output)["findings"][0]
    assert (status, first["name"], contents(tmp_path)) == (0, "observations_never_change", before)
    assert " ".join(cli("diagnose ill")[1].split()).startswith(" ".join(list(first.values())[:3]))
    assert score(cured := train("ppo", Echo, tmp_path / "cured", frames=2_000)) == 10
    assert "observations_never_change" not in names(cured)


@pytest.mark.slow
def test_the_pay_that_it_advises_keeps_an_agent_from_ending_its_episodes(tmp_path):
    ill = train("ppo", Ledge, tmp_path / "ill")
    assert (names(ill)[0], ill.evaluation["length_mean"]) == ("ends_episodes_on_purpose", 5)
    bonus = float(re.search(r"pay (\S+) more", ill.finding)[1])
    cured = train("ppo", Ledge, tmp_path / "cured", env_kwargs={"bonus": bonus})
    assert (cured.evaluation["length_mean"], "ends_episodes_on_purpose" in names(cured)) == (40, False)


@pytest.mark.slow
@pytest.mark.parametrize("name", recipe_sources())
def test_a_healthy_run_gets_no_finding(tmp_path, name):
    recipe, env = importlib.import_module(f"toolkit.recipes.{name}"), Aim if name == "td3" else Echo
    off_policy = {"frames": 4_000, "log_every": 200, "replay_ratio": 32, "minibatch": 64, "gamma": 0.5}
    settings = {
        **dict.fromkeys(("sac", "csac", "td3", "dqn"), off_policy),
        "mappo": {"env": twice(Echo), "frames": 16_000, "collector": "inline"},
        "ppo_lagrangian": {"frames": 40_000, "wrappers": [Costly], "cost_limit": 20},
        "selfplay": {
            "env": in_turns(Echo),
            "frames": 100_000,
            "envs": 16,
            "eval_episodes": 10,
            "information": "perfect",
        },
        "a2c": {"frames": 40_000, "gamma": 0.5},
        "reinforce": {"frames": 16_000, "ranks": 1},
        "iql": {"frames": 100_000, "envs": 2, "steps": 4_096, "data": tmp_path / "tried.npz"},
        "bc": {"frames": 60_000, "data": tmp_path / "log.npz"},
    }.get(name, {"frames": 40_000})
    cues = np.tile([[-1.0, 0], [1, 0]], (99, 1))
    np.savez(tmp_path / "log.npz", observations=cues, actions=(cues[:, 0] > 0).astype(int))
    tried = np.arange(len(cues)) // 2 % 2
    outcomes = {"rewards": tried == (cues[:, 0] > 0), "terminated": np.ones(len(cues))}
    np.savez(tmp_path / "tried.npz", observations=cues, actions=tried, **outcomes)
    result = recipe.train(recipe.Config(**{"env": env, "out": tmp_path / "run"} | settings))
    assert score(result) > (-1 if name == "td3" else 9.9)
    assert (toolkit.diagnose(result), result.finding) == (Diagnosis([], []), None)


def test_every_finding_has_a_case():
    apart = {"observations_never_change", "ends_episodes_on_purpose", "limit_not_kept"}
    assert {case[0] for case in CASES} | apart == {check.__name__ for check in CHECKS}


def test_a_run_that_was_never_paid_says_so(tmp_path):
    result = train("ppo", Echo, tmp_path, env_kwargs={"pay": 0.0}, frames=1_500, epochs=1)
    assert (names(result), "never paid" in result.finding) == (["no_better_than_random"], True)


def test_an_env_that_ignores_its_action_is_named(tmp_path):
    class Deaf(Echo):
        def play(self, action):
            self.cue = self.np_random.normal()
            return self.cue, False

    train("ppo", Deaf, tmp_path, frames=1_500, epochs=1)
    assert "check that step uses the action" in toolkit.diagnose(tmp_path).findings[0]["advice"]


def test_an_end_that_may_be_a_goal_gets_only_a_note(tmp_path):
    train("ppo", Ledge, tmp_path, env_kwargs={"fine": 1.0}, frames=4_000)
    [note] = toolkit.diagnose(tmp_path).notes
    assert ("right if the end is the goal" in note, "ends_episodes_on_purpose" in names(tmp_path)) == (
        True,
        False,
    )


def test_the_signs_and_the_random_score_by_hand(tmp_path):
    train("ppo", Recall, tmp_path, frames=240, steps=30, epochs=1, eval_episodes=100)
    [row], random = rows(tmp_path), summary(tmp_path)["random_play"]
    assert [row["reward_size"], row["reward_square"]] == pytest.approx([1 / 3, 1 / 3])
    assert (row["last_reward"], row["observations_vary"]) == (pytest.approx(row["episode_return"]), 1)
    assert (random["episodes"], random["length_mean"], random["return_most"]) == (100, 3, 1)
    assert abs(random["return_mean"]) < 0.3
    assert toolkit.diagnose(tmp_path).notes == ["The run has too few rows of metrics to judge."]


@pytest.mark.parametrize(
    ("recipe", "settings", "plays"),
    [
        ("ppo", {"envs": 1}, False),
        ("ppo", {"eval_env_kwargs": {"pay": 2.0}}, False),
        ("dqn", {"random_start": False}, False),
        ("dqn", {}, True),
    ],
)
def test_what_may_be_a_real_machine_gets_no_random_actions_unasked(tmp_path, recipe, settings, plays):
    train(recipe, Echo, tmp_path, frames=64, eval_episodes=1, **settings)
    assert bool(summary(tmp_path)["random_play"]) == plays


def test_a_folder_that_is_no_run_is_refused(cli, tmp_path):
    train("ppo", Echo, tmp_path / "runs/one", frames=1)
    assert cli("diagnose missing")[0] == 2
    assert "Name one of the runs inside it" in cli("diagnose runs")[2]
