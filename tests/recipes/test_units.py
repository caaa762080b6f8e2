"""With default flags, the units of observations, rewards and actions do not change what is learnt."""

import importlib

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import toolkit
from tests.helpers import rows
from tests.tiny_envs import Costly
from tests.tiny_teams import Twice
from toolkit.models.moments import BoundedReturns, VectorMoments
from toolkit.recipes import csac, dqn, ppo, sac, td3, threaded_ac
from toolkit.run.result import score_text

TIDY = {"scale": [1, 1], "offset": [0, 0], "pay": 1, "low": -1, "high": 1}
SMALL = {"scale": [1e-6, 1e3], "offset": [0, -5e4], "pay": 1e-3, "low": -0.25, "high": 0.25}
LARGE = {"scale": [300, 1e-3], "offset": [1e4, 1], "pay": 1e3, "low": 100, "high": 900}


class Chase(gymnasium.Env):
    """Each of 8 steps moves a point by up to 0.5, and costs its distance from a goal."""

    def __init__(self, scale, offset, pay, low, high, discrete=False):
        self.scale, self.offset, self.pay, self.low, self.high = (
            np.array(scale),
            np.array(offset),
            pay,
            low,
            high,
        )
        self.observation_space = Box(-np.inf, np.inf, (2,))
        self.action_space = Discrete(3) if discrete else Box(low, high, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places, self.steps = self.np_random.uniform(-1, 1, 2), 0
        return self.shown(), {}

    def shown(self):
        return (self.places * self.scale + self.offset).astype(np.float32)

    def step(self, action):
        share = action / 2 if np.ndim(action) == 0 else (action[0] - self.low) / (self.high - self.low)
        self.places[0] = np.clip(self.places[0] + share - 0.5, -1, 1)
        self.steps += 1
        return self.shown(), -self.pay * abs(self.places[0] - self.places[1]), False, self.steps == 8, {}


def chasing_pair(**units):
    return Twice(Chase, **units)


CASES = {
    "ppo": {"frames": 12_000, "collector": "inline"},
    "mappo": {"frames": 8_000, "collector": "inline", "env": chasing_pair, "envs": 4},
    "ppo_lagrangian": {"frames": 12_000, "collector": "inline", "wrappers": [Costly], "cost_limit": 1e9},
    "a2c": {"frames": 30_000, "ranks": 1, "core": "mlp"},
    "a3c": {"frames": 60_000, "workers": 1, "log_every": 5_000},
    "reinforce": {"frames": 16_000, "ranks": 1},
    "threaded_ac": {"frames": 20_000, "gamma": 0.8, "collector": "inline"},
    "sac": {"frames": 1_500, "hidden": (32, 32)},
    "td3": {"frames": 1_500, "hidden": (32, 32)},
    "csac": {"frames": 1_500, "hidden": (32, 32), "critic_hidden": (32, 32)},
    "dqn": {"frames": 4_000, "hidden": (32, 32)},
}


def curve(name, units, out):
    """The training return in each quarter of the run, and then evaluation's, in tidy units."""
    recipe = importlib.import_module(f"toolkit.recipes.{name}")
    settings = {
        "env": Chase,
        "env_kwargs": units | {"discrete": name == "dqn"},
        "eval_episodes": 50,
        "log_every": 0,
    }
    result = recipe.train(recipe.Config(**settings | CASES[name], device="cpu", out=out))
    returns = [row["episode_return"] for row in rows(out) if row.get("episode_return") is not None]
    quarters = [part.mean() for part in np.array_split(returns, 4)]
    return np.array([*quarters, result.evaluation["return_mean"]]) / units["pay"]


@pytest.mark.parametrize(
    "name", [name if name in ("ppo", "dqn") else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_the_learning_curve_is_the_same_in_any_units(name, tmp_path):
    tidy, small, large = (
        curve(name, units, tmp_path / str(i)) for i, units in enumerate((TIDY, SMALL, LARGE))
    )
    assert tidy[-1] > -2  # random actions have -5.6
    assert small == pytest.approx(tidy, abs=0.4)
    assert large == pytest.approx(tidy, abs=0.4)


@pytest.mark.parametrize("pay", [1e-3, 1e3])
@pytest.mark.parametrize("recipe", [csac, td3, dqn], ids=lambda recipe: recipe.Config.recipe)
def test_values_are_in_the_envs_units_even_past_a_short_time_limit(recipe, pay, tmp_path):
    class Steady(Chase):
        def step(self, action):
            return self.shown(), pay, False, True, {}

    settings = {
        "env": Steady,
        "env_kwargs": TIDY | {"discrete": recipe is dqn},
        "gamma": 0.8,
        "hidden": (16,),
    }
    settings |= {
        "frames": 1_000,
        "tau": 0.2,
        "minibatch": 32,
        "replay_ratio": 32,
        "lr": 3e-3,
        "log_every": 100,
    }
    settings |= {"target_every": 16, "tau": 1} if recipe is dqn else {}
    recipe.train(recipe.Config(**settings, out=tmp_path))
    assert rows(tmp_path)[-1]["q_value"] == pytest.approx(pay / (1 - 0.8), rel=0.1)


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_a_number_of_any_size_is_standardised_and_a_constant_one_is_0(size):
    moments, seen = VectorMoments(3), size * torch.tensor([[1.0, 7, 0], [3, 7, 0]])
    moments.add(moments.sums(seen))
    torch.testing.assert_close(moments(seen), torch.tensor([[-1.0, 0, 0], [1, 0, 0]]))


def test_a_number_that_never_changed_is_ignored_until_training_sees_it_change():
    moments, changed = VectorMoments(2), torch.tensor([[295.15, 1.0]])
    moments.add(moments.sums(torch.tensor([[294.15, 0]]).repeat(2047, 1)))
    assert moments(changed).tolist() == [[0, 0]]
    moments.add(moments.sums(changed))
    assert moments(changed).tolist() == [[10, 10]]


def test_a_score_in_small_units_keeps_its_digits():
    scores = {"return_mean": -0.05226, "return_std": 0.019, "episodes": 10}
    assert score_text(scores) == "-0.05226 ± 0.019 over 10 episodes"


def test_check_plays_the_whole_range_of_actions():
    class Valve(Chase):
        def step(self, action):
            return self.shown(), float(action[0]), False, True, {}

    report = toolkit.check_env(Valve, env_kwargs=LARGE)
    assert float(report.facts["Random actions"].split()[1]) == pytest.approx(500, abs=50)
    assert "normalized" not in str(report)


@pytest.mark.parametrize(
    ("returns", "scale"), [([0, 0], 1), ([10, 10], 0.5), ([-4, 4], 0.25), ([0] * 999 + [100], 0.05)]
)
def test_the_scale_of_rewards_follows_their_spread_unless_the_largest_return_would_pass_5(returns, scale):
    moments = BoundedReturns()
    moments.add(moments.sums(torch.tensor(returns)))
    moments.cover(max(map(abs, returns)))
    assert moments.scale.item() == pytest.approx(scale)


def test_schedules_follow_the_budget_and_a_resume_with_more_frames_keeps_them(tmp_path):
    assert [sac.Config(preset="none", frames=frames).warm_up for frames in (8_000, 100_000, 10**7)] == [
        160,
        2_000,
        10_000,
    ]
    assert sac.Config(preset="none", frames=8_000, warm_up=7).warm_up == 7
    settings = {"preset": "none", "hidden": (4,), "eval_episodes": 1, "out": tmp_path}
    dqn.train(first := dqn.Config(**settings, frames=200))
    resumed = dqn.Config(out=tmp_path, resume=True, frames=10_000)
    assert (first.epsilon_frames, first.warm_up) == (resumed.epsilon_frames, resumed.warm_up) == (40, 4)


def test_ppo_leaves_its_policy_alone_until_a_reward_comes(tmp_path):
    settings = {"env": Chase, "env_kwargs": TIDY | {"pay": 0, "discrete": True}, "collector": "inline"}
    result = ppo.train(ppo.Config(**settings, frames=4_096, eval_episodes=1, out=tmp_path))
    assert result.policy.value([0.5, -0.5]) == 0
    assert max(abs(row["kl"]) for row in rows(tmp_path)) < 1e-6


@pytest.mark.slow
def test_threaded_ac_keeps_what_it_has_learnt_with_its_default_gamma(tmp_path):
    settings = {"env": Chase, "env_kwargs": TIDY, "collector": "inline", "frames": 60_000}
    result = threaded_ac.train(threaded_ac.Config(**settings, eval_episodes=50, device="cpu", out=tmp_path))
    assert result.evaluation["return_mean"] > -3  # random actions have -5.6, and fleeing old actions -10
