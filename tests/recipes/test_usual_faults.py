"""Faults that RL libraries keep repeating, through the recipes that wrap the spine in parts of their own."""

import functools
import importlib

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import toolkit
from tests.helpers import last_checkpoint, random_decisions, rows
from tests.tiny_envs import Costly, Counter, Faulty
from tests.tiny_games import in_turns
from toolkit import InputError

QUICK = {"frames": 128, "envs": 2, "steps": 8, "minibatch": 8, "hidden": (4,), "device": "cpu"}
QUICK |= {"eval_episodes": 2, "eval_every": 0, "log_every": 0, "lr": 3e-4, "lr_schedule": "linear"}
OWN = {
    "csac": {"warm_up": 16, "replay_ratio": 2, "replay_size": 999, "critic_hidden": (4,)},
    "iql": {},
    "ppo_lagrangian": {"collector": "inline", "epochs": 1, "cost_limit": 99},
    "selfplay": {"collector": "inline", "epochs": 1},
}
each_recipe = pytest.mark.parametrize("name", OWN)
each_that_collects = pytest.mark.parametrize("name", ["csac", "ppo_lagrangian", "selfplay"])


def costly(make):
    return Costly(make())


def train(name, out, make, each_batch=None, **settings):
    recipe = importlib.import_module(f"toolkit.recipes.{name}")
    env = in_turns(make) if name == "selfplay" else functools.partial(costly, make)
    if name == "iql":
        settings["data"] = out.with_suffix(".npz")
        random_decisions({"env": make}, settings["data"])
    return recipe.train(recipe.Config(**QUICK | OWN[name] | settings, env=env, out=out), each_batch)


@pytest.mark.parametrize("name", ["csac", "iql", "ppo_lagrangian"])
def test_actions_that_start_below_0_stay_in_their_space(name, tmp_path):
    policy = train(name, tmp_path, functools.partial(Counter, actions=Discrete(3, start=-1))).policy
    assert {int(policy.act([1.0], sample=True)) for _ in range(200)} == {-1, 0, 1}


@pytest.mark.parametrize("name", ["csac", "iql", "ppo_lagrangian"])
def test_unbounded_actions_are_legal_or_refused(name, tmp_path):
    actions = Box(np.float32([-np.inf, 0]), np.float32([np.inf, 1]))
    make = functools.partial(Counter, actions=actions)
    if name == "ppo_lagrangian":
        assert actions.contains(train(name, tmp_path, make).policy.act([1.0], sample=True))
    else:
        with pytest.raises(InputError, match="bound"):
            train(name, tmp_path, make)


@each_that_collects
@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_a_number_that_is_not_finite_stops_the_run_with_its_last_good_state(name, fault, tmp_path):
    with pytest.raises((FloatingPointError, InputError), match=rf"(?s)(?=.*{fault})(?=.*nv \d.* at step \d)"):
        train(name, tmp_path, functools.partial(Faulty, fault, after=20))
    saved = last_checkpoint(tmp_path)
    assert saved["frames"] >= 32
    assert all(own.isfinite().all() for own in saved["model_state_dict"].values())


@each_recipe
def test_a_loaded_policy_acts_as_it_did_on_observations_near_1000(name, tmp_path):
    models = []
    result = train(
        name, tmp_path, functools.partial(Counter, offset=1e3), lambda run: models.append(run._state.model)
    )
    loaded = toolkit.load_policy(result.path)._agent
    trained = models[0].policy_of(0) if name == "selfplay" else models[0]
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), atol=0, rtol=0)
    assert float(loaded.normalizer.of("observation").count) > 0


@each_recipe
def test_a_resume_takes_up_the_schedule_and_a_second_start_is_refused(name, tmp_path):
    train(name, tmp_path, Counter, lambda run: run.frames == 64 and run.stop())
    with pytest.raises(InputError, match="--resume"):
        train(name, tmp_path, Counter)
    assert train(name, tmp_path, Counter, resume=True).frames == 128
    assert next(row["lr"] for row in rows(tmp_path) if row["frames"] == 80) == pytest.approx(1.5e-4)


@pytest.mark.slow
@each_that_collects
def test_the_normaliser_counts_the_steps_of_both_ranks(name, tmp_path):
    counts = [
        float(
            train(name, tmp_path / str(ranks), Counter, **own)
            .policy._agent.normalizer.of("observation")
            .count
        )
        for ranks, own in ((1, {"envs": 4}), (2, {"ranks": 2}))
    ]
    assert counts[0] == counts[1] > 64
