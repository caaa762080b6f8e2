import importlib

import pytest

QUICK = {"frames": 64, "envs": 2, "steps": 16, "eval_episodes": 1, "device": "cpu", "max_episode_steps": 6}
RECIPES = {
    "ppo": {"collector": "inline", "epochs": 1, "env": "Pendulum-v1"},
    **{
        name: {"warm_up": 16, "replay_ratio": 1, "minibatch": 8, "hidden": (8,)}
        for name in ("sac", "td3", "dqn")
    },
    "threaded_ac": {},
    "reinforce": {"ranks": 1},
    "a2c": {"core_layers": 2},
    "a3c": {"workers": 1},
}


@pytest.fixture(scope="session", params=RECIPES)
def run_of_each_recipe(request, tmp_path_factory):
    recipe, out = importlib.import_module(f"toolkit.recipes.{request.param}"), tmp_path_factory.mktemp("run")
    return recipe.train(recipe.Config(**QUICK | RECIPES[request.param], out=out)).path
