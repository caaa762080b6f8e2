"""Keeping a cost under a limit: `ppo_lagrangian`, and limits in `--best-by`."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

import toolkit
from tests.helpers import SMALL, last_checkpoint, rows, small_config, summary
from toolkit import InputError
from toolkit.config.criteria import criterion
from toolkit.experiments.sweeping.lineage import Member
from toolkit.recipes import ppo, ppo_lagrangian


class Throttle(gymnasium.Env):
    """Each of 4 steps pays the action and costs its square, so a limit of 1 allows a return of 2."""

    observation_space, action_space = Box(0, 4, (1,)), Box(0, 1, (1,))

    def __init__(self, unit=1.0, has_six_results=False):
        self.unit, self.has_six_results = unit, has_six_results

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        seen, reward, cost = (
            np.full(1, self.time, np.float32),
            float(action[0]),
            self.unit * float(action[0]) ** 2,
        )
        if self.has_six_results:
            return seen, reward, cost, self.time == 4, False, {}
        return seen, reward, self.time == 4, False, {"cost": cost}


class Scripted(Throttle):
    """Its evaluations give the next of `script`'s returns and costs."""

    def __init__(self, script):
        self.script, self.outcome = script, (0.0, 99.0)

    def use_for_evaluation(self, limit):
        self.outcome = next(self.script, self.outcome)

    def step(self, action):
        return np.zeros(1, np.float32), self.outcome[0], True, False, {"cost": self.outcome[1]}


def train(out, **settings):
    plain = {"env": Throttle, "cost_limit": 1, "collector": "inline", "device": "cpu"}
    return ppo_lagrangian.train(ppo_lagrangian.Config(**SMALL | plain | settings, out=out))


def scripted(out, script, **settings):
    [first, *rest] = script
    outcomes = iter([first, (0.0, 0.0), *rest])  # random play follows the first evaluation
    limits = {"best_by": "cost<=5", "eval_every": 32, "eval_episodes": 1}
    config = small_config(
        env=lambda: Scripted(outcomes), frames=32 * len(script), out=out, **limits | settings
    )
    return ppo.train(config)


@pytest.mark.slow
@pytest.mark.parametrize("collector", ["inline", "async"])
def test_it_finds_the_constrained_optimum(tmp_path, collector):
    settings = {"envs": 8, "steps": 32, "minibatch": 64, "epochs": 5, "hidden": (16,), "lr": 5e-3}
    result = train(tmp_path, **settings, frames=60_000, collector=collector, eval_every=5_000)
    late = rows(tmp_path)[-30:]
    assert np.mean([row["episode_cost"] for row in late]) == pytest.approx(1, abs=0.05)
    best = toolkit.evaluate(result, checkpoint="best")
    assert (best["cost"] <= 1, 1.85 < best["return_mean"] <= 2) == (True, True), best


def test_neither_the_costs_units_nor_six_results_change_what_is_learnt(tmp_path):
    def weights(name, unit, **more):
        train(tmp_path / name, cost_limit=unit / 2, env_kwargs={"unit": unit, **more}, lr=0.01)
        return last_checkpoint(tmp_path / name)["model_state_dict"]

    plain = weights("plain", 1.0)
    torch.testing.assert_close(weights("other", 2.0**20, has_six_results=True), plain)
    assert rows(tmp_path / "plain")[-1]["multiplier"] > 0


def test_the_multiplier_by_hand():
    multiplier = ppo_lagrangian.Multiplier(
        ppo_lagrangian.Config(cost_limit=10, margin=0, gain_p=1, gain_i=0.1, gain_d=2)
    )
    assert multiplier.after(None) == 0
    assert multiplier.after(30) == pytest.approx(1 + 0.1)  # an excess of 20, over the mean of 10 and 30
    assert multiplier.after(40) == pytest.approx(1.5 + 0.25 + 2 * 0.5)
    assert multiplier.after(None) == pytest.approx(0.25)
    assert [multiplier.after(0) for _ in range(9)][-1] == multiplier.summed_excess == 0


def test_a_cut_episodes_cost_goes_on_in_its_own_critic():
    def pair(*values):
        return torch.tensor([[values]])

    ends = {"done": pair(True), "terminated": pair(False), "reward": pair(1.0)}
    batch = TensorDict(
        {"state_value": pair(4.0, 3.0), "next": ends | {"state_value": pair(10.0, 20.0)}}, [1, 1]
    )
    config = ppo_lagrangian.Config(collector="inline")
    found = [
        ppo_lagrangian.with_advantages(batch, i, pair(paid), config) for i, paid in enumerate([1.0, 2.0])
    ]
    assert [float(own["value_target"]) for own in found] == pytest.approx([10.9, 21.8])


def test_a_resume_is_exact_and_the_policy_deploys(tmp_path):
    settings = {"cost_limit": 0.5, "lr_schedule": "constant", "core": "gru", "sequence": 4, "resume": True}
    whole = train(tmp_path / "whole", **settings)
    train(tmp_path / "parts", **settings, frames=64)
    train(tmp_path / "parts", **settings)
    first, second = (last_checkpoint(tmp_path / name) for name in ("whole", "parts"))
    torch.testing.assert_close(first["model_state_dict"], second["model_state_dict"], atol=0, rtol=0)
    assert np.shape(whole.policy.value([0])) == ()
    assert toolkit.export(whole, tmp_path / "policy.pt2", also=["value"]).outputs["value"][0] == ()


def test_best_is_the_best_that_kept_the_limit(tmp_path):
    result = scripted(tmp_path, [(1.0, 2.0), (9.0, 25.0), (3.0, 5.0), (8.0, 6.0)])
    assert (torch.load(tmp_path / "best.pt")["frames"], summary(tmp_path)["best_return"]) == (96, 3)
    assert (result.kept_limits, "The last policy breaks cost<=5. best.pt" in str(result)) == (True, True)
    comparison = toolkit.compare(tmp_path)
    assert str(comparison).splitlines()[0].split()[-3:] == ["cost<=5", "Frames", "Seconds"]
    assert "ppo breaks cost<=5 in 1 of its 1 runs." in comparison.warnings


def test_a_run_that_never_kept_it_says_so_and_has_no_best(tmp_path):
    result = scripted(tmp_path, [(9.0, 25.0), (9.0, 6.0)])
    assert (result.kept_limits, summary(tmp_path)["kept_limits"]) == (False, False)
    assert "No evaluation kept cost<=5" in str(result)
    with pytest.raises(InputError, match="No evaluation has given a score within"):
        toolkit.load_policy(tmp_path, checkpoint="best")


def test_an_upper_limit_is_on_the_sum_unless_it_says_last(tmp_path):
    def cost(limit):
        config = small_config(env=Throttle, best_by=limit, frames=32, lr=0, out=tmp_path / limit[:4])
        return ppo.train(config).evaluation["cost"]

    assert [cost("cost<=0.5"), cost("last:cost<=0.5")] == pytest.approx([1, 0.25], abs=0.1)


@pytest.mark.slow
def test_the_advice_for_a_missed_limit_cures_it(tmp_path):
    settings = {"envs": 8, "steps": 32, "minibatch": 64, "lr": 5e-3, "frames": 8_000, "eval_every": 1_000}
    settings |= {"cost_limit": 0.5, "gain_p": 0, "gain_d": 0, "gain_i": 0.03}
    [first, *_] = toolkit.diagnose(train(tmp_path / "ill", **settings)).findings
    assert first["name"] == "limit_not_kept"
    assert train(tmp_path / "cured", **settings | first["settings"]).kept_limits


def test_stop_at_needs_the_limit_too(tmp_path):
    script = [(9.0, 25.0), (1.0, 0.0), (9.0, 5.0), (9.0, 5.0)]
    result = scripted(tmp_path / "eval", script, stop_at=8, stop_on="eval")
    assert (result.status, result.frames) == ("solved", 96)
    assert scripted(tmp_path / "recent", script, stop_at=-1).status == "finished"  # training costs 99


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("cost <= 5", "return,cost<=5"),
        ("min:time; costs.heat<1E-3, success>=.9", "min:time,costs.heat<=0.001,success>=0.9"),
        ("min:a,b", "min:a,b"),
    ],
)
def test_limits_as_they_are_typed(text, meant):
    assert str(criterion(text)) == meant


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("ppo --best-by cost<=2,5", "a point as the decimal mark"),
        ("ppo --best-by cost<=many", "takes a figure and limits"),
        ("ppo_lagrangian", "Give --cost-limit"),
        (
            "ppo_lagrangian --cost-limit 1 --network siamese --wrappers tests.tiny_envs:Costly",
            "needs --network towers",
        ),
        ("ppo_lagrangian --cost-limit 1 --collector inline --frames 1 --cost lenght", "has had no lenght"),
    ],
)
def test_refusals(cli, flags, message):
    status, _, errors = cli(f"train {flags}")
    assert (status, message in errors) == (2, True), errors


def test_a_new_limit_replaces_that_of_a_stored_config(tmp_path):
    train(tmp_path, frames=1, best_by="min:length")
    again = ppo_lagrangian.Config.from_file(tmp_path / "config.toml", env=Throttle, cost_limit=3)
    assert (again.best_by, again.info_keys) == ("min:length,cost<=3", ("cost",))


def test_a_limit_on_a_name_that_begins_like_return_is_on_its_sum():
    limits = criterion("returned_items<=5,return_std<=5").limits
    assert [limit.is_on_a_sum for limit in limits] == [True, False]


@pytest.mark.slow
def test_a_search_prefers_what_keeps_the_limit(tmp_path):
    class Dear(Throttle):
        def step(self, action):
            seen, _, *ends, _ = super().step(action)
            return seen, self.unit, *ends, {"cost": self.unit}

    options = {"search": {"env_kwargs.unit": [0.25, 0.5, 1.0]}, "trials": 6}
    settings = {"env": Dear, "cost_limit": 2, "frames": 32, "envs": 2, "steps": 16, "collector": "inline"}
    result = toolkit.sweep("ppo_lagrangian", seeds=[1], out=tmp_path, **options, **settings)
    assert result.runs[0]["score"] == 2


def test_so_does_a_population():
    breaking, keeping, failed = (Member("run", {}, None, score=own) for own in (9.0, 1.0, None))
    breaking.keeps_limits = False
    assert keeping.standing > breaking.standing > failed.standing
