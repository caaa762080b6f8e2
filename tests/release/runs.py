"""Stored runs of the recipes that `cases.py` lacks.

`python -m tests.release.runs COMMIT` records them, with that commit's toolkit imported. It is done once.
"""

import importlib
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict

import toolkit
from tests import own_recipe
from tests.helpers import last_checkpoint, random_decisions, rows
from toolkit.cli import main

SMALL = {"preset": "none", "device": "cpu", "envs": 2, "steps": 4, "max_episode_steps": 12, "frames": 48}
SMALL |= {"lr": 0.01, "log_every": 0, "eval_episodes": 1}
REPLAY = {"env": "Pendulum-v1", "hidden": (4,), "minibatch": 8, "replay_ratio": 4, "warm_up": 16}
REPLAY |= {"replay_size": 400}
TEAM = {"env": "mpe2.simple_spread_v3:parallel_env", "hidden": (4,), "minibatch": 12, "epochs": 2}
PPO = {"hidden": (2,), "minibatch": 8, "epochs": 1, "collector": "inline"}
ROOMS = {"env": "toolkit/Navigation-v0", "network": "siamese", "hidden": (1, 1, 1), "normalize": True}
TRAINED = {
    "sac": ("sac", REPLAY | {"normalize": True, "layer_norm": True}),
    "tqc": ("sac", REPLAY | {"quantiles": 3, "drop": 1, "n_step": 2, "priority": 0.5}),
    "td3": ("td3", REPLAY | {"noise_steps": 2}),
    "dqn": ("dqn", REPLAY | {"env": "CartPole-v1", "frame_stack": 2, "target_every": 16}),
    "bc": ("bc", {"env": "CartPole-v1", "hidden": (4,), "minibatch": 4, "data": "decisions.npz"}),
    "mappo": ("mappo", TEAM | {"collector": "inline"}),
    # Each keeps its normalisers' statistics in another way.
    "ppo-pixels": (
        "ppo",
        PPO | {"env": "tests.release.runs:cameras", "normalize_images": True, "critic_keys": ["c", "z"]},
    ),
    "ppo-siamese": ("ppo", PPO | ROOMS),
    "mappo-state": ("mappo", PPO | {"env": "tests.tiny_teams:RelayWithState", "share": False}),
    "dqn-goals": ("dqn", REPLAY | {"env": "tests.tiny_envs:Line", "normalize": True, "hindsight": 0.5}),
    "own": (None, {"env": "CartPole-v1", "collector": "inline"}),
}
NAMES = [*TRAINED, "sb3-sac"]
RESUMED_TO = 120


def cameras():
    """Two vectors and an image for the actor, and one of each for the critic."""
    image = Box(0, 255, (1, 2, 2), np.uint8)
    space = Dict(
        {"a": Box(-9, 9, (3,)), "b.1": Box(-9, 9, (1,)), "c": image, "d": image, "z": Box(-9, 9, (2,))}
    )

    def show(x):
        pixels = np.uint8(128 + 100 * np.sin(9 * x)).reshape(1, 2, 2)
        return {"a": x[:3] + 2, "b.1": 3 * x[3:], "c": pixels, "d": 255 - pixels, "z": x[:2] - 1}

    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), show, space)


def behaviour(run):
    """Greedy and sampled actions along a fixed sequence of observations."""
    policy, numbers = toolkit.load_policy(run, seed=0, trust_code=True), []
    spaces = policy.observation_space
    spaces.seed(0)
    for step in range(8):
        action = policy.act(spaces.sample(), sample=step % 2 == 1)
        numbers += list(np.hstack(list(action.values()) if isinstance(action, dict) else [action]))
    return [float(number) for number in numbers]


def resume(stored):
    """Train a copy further, in the working folder. Returns its weights and the size of its replay memory."""
    run = shutil.copytree(stored, Path(stored.name))
    if stored.name == "own":
        own_recipe.train(own_recipe.Config(out=run, resume=True, frames=RESUMED_TO))
    else:
        shutil.copy(stored.parent / "decisions.npz", ".")
        frames = 1_024 if stored.name == "sb3-sac" else RESUMED_TO  # past its warm-up
        main(["resume", str(run), "--frames", str(frames), "--trust-code"])
    return last_checkpoint(run)["model_state_dict"], rows(run)[-1].get("replay_frames")


def _import_sb3(run):
    from stable_baselines3 import SAC

    options = {"learning_starts": 8, "batch_size": 8, "buffer_size": 400, "policy_kwargs": {"net_arch": [4]}}
    SAC("MlpPolicy", "Pendulum-v1", seed=0, **options).learn(16).save("model.zip")
    toolkit.import_checkpoint("model.zip", run, env="Pendulum-v1")


def record(folder):
    folder.mkdir()
    shutil.copy(random_decisions({"env": "CartPole-v1"}, "decisions.npz"), folder)
    # Small pages, so that these memories lie in the replay folder as well as in the checkpoint.
    with mock.patch("toolkit.learn.replay.memory._PAGE_BYTES", 1_000):
        for name, (recipe, settings) in TRAINED.items():
            module = importlib.import_module(f"toolkit.recipes.{recipe}") if recipe else own_recipe
            module.train(module.Config(**SMALL | settings, out=folder / name))
    _import_sb3(folder / "sb3-sac")
    for unneeded in [*folder.glob("*/curves.png"), *folder.glob("*/best.pt")]:
        unneeded.unlink()
    resumed = {name: resume(folder / name) for name in NAMES}
    torch.save(resumed, folder / "resumed.pt")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(behaviour(folder / name))}" for name in NAMES)
    (folder / "behaviour.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        record(target)
