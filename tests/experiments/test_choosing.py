"""`toolkit train --env`, with no recipe."""

import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete

from tests.helpers import summary
from tests.tiny_envs import Counter
from tests.tiny_teams import Relay
from toolkit.config import RunConfig
from toolkit.envs import EnvSource
from toolkit.experiments.choosing import choose


def never():
    raise AssertionError("the env was stepped")


@pytest.mark.parametrize(
    ("env", "given", "seconds", "recipe", "reason"),
    [
        (Relay, {}, None, "mappo", "agents"),
        (lambda: Counter(actions=MultiDiscrete([2, 2])), {"frames": 10}, None, "ppo", "neither one choice"),
        (lambda: Counter(actions=Box(-np.inf, 1, (1,))), {"frames": 10}, None, "ppo", "finite bounds"),
        ("Pendulum-v1", {"frames": 10, "epochs": 3}, None, "ppo", "it has --epochs"),
        ("Pendulum-v1", {"frames": 10, "preset": "published"}, None, "ppo", "--preset published"),
        ("Pendulum-v1", {"frames": 10, "normalize_rewards": False}, None, "ppo", "--no-normalize-rewards"),
        ("Pendulum-v1", {"n_step": 2}, None, "csac", "it has --n-step"),
        ("Pendulum-v1", {"frames": 50_000}, None, "csac", "50,000 frames are few"),
        ("Pendulum-v1", {"frames": 10**6}, 1e-4, "ppo", "10,000 steps a second"),
        ("CartPole-v1", {}, 0.01, "csac", "100 steps a second"),
        ("toolkit/Catch-v0", {}, 0.01, "ppo", "cheap"),  # an update on images costs more
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_goes_by_the_spaces_the_flags_the_budget_and_the_cost(env, given, seconds, recipe, reason):
    source = EnvSource.from_settings(vars(RunConfig(env=env, preset="none")))
    choice = choose(source, given, (lambda: seconds) if seconds else never)
    assert (choice.recipe, reason in choice.reason) == (recipe, True), choice


def test_the_command_that_check_ends_with_trains_says_why_and_resumes_alike(cli, tmp_path):
    status, report, _ = cli("check Pendulum-v1 --max-episode-steps 5")
    command = report.splitlines()[-1].removeprefix("Train on it with: toolkit ")
    assert (status, command) == (0, "train --env Pendulum-v1 --max-episode-steps 5")
    status, _, errors = cli(f"{command} --frames 64 --eval-episodes 1 --out run")
    assert (status, "Chose csac, as 64 frames are few" in errors) == (0, True), errors
    assert cli(f"{command} --frames 1M --time-limit 0.01 --out run --resume")[0] == 0
    assert summary(tmp_path / "run")["recipe"] == "csac"


def test_with_neither_a_recipe_nor_an_env_it_names_both(cli):
    status, _, errors = cli("train --frames 10")
    assert (status, "RECIPE comes first" in errors, "--env ID" in errors) == (2, True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--clip 0.1 --tau 0.1", "--clip is for ppo, and --tau is for csac"),
        ("--epsilon 0.1", "With no RECIPE"),
    ],
)
def test_flags_that_no_choice_takes_are_explained(cli, flags, message):
    status, _, errors = cli(f"train --env Pendulum-v1 {flags}")
    assert (status, message in errors) == (2, True), errors
