import importlib

import pytest

from tests.helpers import random_decisions

QUICK = {"frames": 64, "envs": 2, "steps": 16, "eval_episodes": 1, "device": "cpu", "max_episode_steps": 6}
RECIPES = {
    "ppo": {"collector": "inline", "epochs": 1, "env": "Pendulum-v1"},
    **{
        name: {"warm_up": 16, "replay_ratio": 1, "minibatch": 8, "hidden": (8,)}
        for name in ("sac", "csac", "td3", "dqn")
    },
    "ppo_lagrangian": {
        "collector": "inline",
        "epochs": 1,
        "env": "Taxi-v4",
        "cost": "prob",
        "cost_limit": 99,
    },
    "iql": {"env": "Pendulum-v1", "minibatch": 8, "hidden": (8,)},
    "bc": {"env": "Pendulum-v1"},
    "threaded_ac": {},
    "reinforce": {"ranks": 1},
    "a2c": {"core_layers": 2},
    "a3c": {"workers": 1},
}


@pytest.fixture(scope="session", params=RECIPES)
def run_of_each_recipe(request, tmp_path_factory):
    recipe, out = importlib.import_module(f"toolkit.recipes.{request.param}"), tmp_path_factory.mktemp("run")
    own = RECIPES[request.param]
    data = {"data": random_decisions(own, out.with_suffix(".npz"))} if request.param in ("bc", "iql") else {}
    return recipe.train(recipe.Config(**QUICK | own | data, out=out)).path
