"""The runs that a release is recorded with."""

import importlib
import platform
import re
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Dict

import toolkit
from tests.helpers import last_checkpoint

SMALL = {"preset": "none", "device": "cpu", "hidden": (4,), "core_size": 4, "eval_episodes": 1}
SMALL |= {"env": "CartPole-v1", "envs": 2, "max_episode_steps": 12, "frames": 48, "lr": 0.01, "log_every": 0}
PPO = {"steps": 8, "minibatch": 8, "epochs": 2, "sequence": 4, "collector": "inline", "entropy": 0.01}
A2C = {"steps": 8, "ranks": 1}
REPLAY = {"steps": 4, "replay_size": 32, "minibatch": 8, "collector": "inline"}
DICT = {"env": "tests.tiny_envs:Everything", "ignore_keys": ["note"], "critic_keys": ["secret"]}
RETUNED = {"lag_correction": False, "normalize_eps": 1e-8, "scale_near_bounds": False}
PPO |= {"gamma": 0.99, "gae_lambda": 0.95, "log_std": 0.0, "critic_gain": 1.0, "lr_schedule": "constant"}

STORED = {
    "ppo-mlp": ("ppo", PPO | {"env": "Pendulum-v1"}),
    "ppo-dict": ("ppo", PPO | DICT),
    "a2c-gru": ("a2c", A2C),
    "threaded-image": ("threaded_ac", REPLAY | {"env": "toolkit/Catch-v0", "replay_size": 8, "hidden": (1,)}),
    "reinforce-mlp": ("reinforce", {"ranks": 1, "normalize": False}),
    "a3c-mlp": ("a3c", {"steps": 4, "workers": 1, "log_every": 16}),
}
REPEATABLE = [name for name in STORED if name not in ("a3c-mlp", "threaded-image")]


def train(case, out):
    recipe = importlib.import_module(f"toolkit.recipes.{case[0]}")
    as_it_was = {name: value for name, value in RETUNED.items() if hasattr(recipe.Config, name)}
    recipe.train(recipe.Config(**SMALL | as_it_was | case[1], out=out))
    return last_checkpoint(out)["model_state_dict"]


def behaviour(run):
    """Greedy actions, sampled ones and values along a fixed sequence of observations."""
    policy, numbers = toolkit.load_policy(run, seed=0), []
    space = policy.observation_space
    if isinstance(space, Dict):
        space = Dict([(key, part) for key, part in space.items() if key != "note"])
    space.seed(0)
    for step in range(8):
        observation = space.sample()
        if "reinforce" not in run.name:
            numbers.append(policy.value(observation))
        action = policy.act(observation, sample=step % 2 == 1)
        numbers += list(np.hstack(list(action.values()) if isinstance(action, dict) else [action]))
    return [float(number) for number in numbers]


def arithmetic():
    """What decides the last bit of a result."""
    cpu = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else platform.node()
    processor = re.findall(r"(?m)^(?:model name|flags)\s*: (.*)", cpu)[:2]
    return [*processor, str(torch.__version__), np.__version__, *platform.libc_ver()]
