"""Each family with default flags and no preset, beside SB3's defaults. All of it takes hours.

A share is 0 for random actions and 1 for the reference. With --out, a later call goes on where one stopped.
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.bench.measure import print_row, run_python
from toolkit.envs import EnvSource
from toolkit.experiments.random_play import play_randomly
from toolkit.parallel.processes import usable_cpus

EPISODES = 50
HELD_OUT = ("LunarLanderContinuous-v3", "BipedalWalker-v3", "Acrobot-v1")  # no default was chosen by these
ZOO, PRESET, XQC, SOLVED = "RL Zoo", "our preset", "XQC", "solved"


class Task(NamedTuple):
    env: str
    frames: int
    reference: float
    source: str


SUITES = {
    "ppo": [
        Task("CartPole-v1", 100_000, 500, ZOO),
        Task("Pendulum-v1", 100_000, -172.2, ZOO),
        Task("MountainCarContinuous-v0", 20_000, 88.3, ZOO),
        Task("FrozenLake8x8-v1", 200_000, 0.85, SOLVED),
        Task("LunarLander-v3", 1_000_000, 242.1, ZOO),
        Task("MinAtar/Breakout-v1", 1_000_000, 12.0, PRESET),
        Task("Hopper-v5", 1_000_000, 2410, ZOO),
        Task("HalfCheetah-v5", 1_000_000, 5819, ZOO),
        Task("Walker2d-v5", 1_000_000, 3479, ZOO),
        Task("Ant-v5", 1_000_000, 1327, ZOO),
        Task("Acrobot-v1", 500_000, -80.9, PRESET),
        Task("LunarLanderContinuous-v3", 1_000_000, 270.9, ZOO),
        Task("BipedalWalker-v3", 2_000_000, 306.6, PRESET),
    ],
    "csac": [
        Task("CartPole-v1", 50_000, 500, ZOO),
        Task("Pendulum-v1", 20_000, -157.0, ZOO),
        Task("MountainCarContinuous-v0", 50_000, 94.7, ZOO),
        Task("LunarLander-v3", 100_000, 235.1, "our dqn"),
        Task("Hopper-v5", 100_000, 2828, XQC),
        Task("HalfCheetah-v5", 100_000, 8597, XQC),
        Task("Walker2d-v5", 100_000, 3612, XQC),
        Task("Ant-v5", 100_000, 3018, XQC),
        Task("Acrobot-v1", 100_000, -76.6, ZOO),
        Task("LunarLanderContinuous-v3", 100_000, 260.4, f"{ZOO} at 500k"),
        Task("BipedalWalker-v3", 100_000, 297.7, f"{ZOO} at 500k"),
    ],
    "dqn": [
        Task("CartPole-v1", 50_000, 500, ZOO),
        Task("FrozenLake8x8-v1", 200_000, 0.85, SOLVED),
        Task("LunarLander-v3", 100_000, 154.4, ZOO),
        Task("MinAtar/Breakout-v1", 500_000, 12.0, f"{PRESET} for ppo, at 1M"),
        Task("Acrobot-v1", 100_000, -76.6, ZOO),
    ],
    "mappo": [Task("mpe2.simple_spread_v3:parallel_env", 500_000, -18, "the target")],
}


def ours(recipe, task, seed):
    with tempfile.TemporaryDirectory() as out:
        line = f"train {recipe} --preset none --frames {task.frames} --seed {seed} --threads 1 --eval-every 0"
        run_python(
            "-m", "toolkit", *shlex.split(line), "--eval-episodes", EPISODES, "--env", task.env, "--out", out
        )
        return json.loads((Path(out) / "summary.json").read_text())["evaluation"]["return_mean"]


def peer(recipe, task, seed):
    job = json.dumps([recipe, task.env, task.frames, seed, EPISODES])
    return float(run_python("-m", "tests.bench.sides.sb3_defaults", job).output.split()[-1])


def random_play(recipe, task, seed):
    source = EnvSource.from_settings({"env": task.env, "env_kwargs": {}})
    return statistics.mean(episode["return"] for episode in play_randomly(source, 60, 50_000, 5).episodes)


SIDES = {"toolkit": ours, "sb3": peer, "random": random_play}


def result(folder, side, recipe, task, seed, trains=True):
    """The score and its seconds, or None if it is not stored and may not be trained."""
    file = folder / f"{side}-{recipe}-{task.env.replace('/', '-')}-{task.frames}-{seed}.json"
    if trains and not file.exists():
        began = time.perf_counter()
        score = SIDES[side](recipe, task, seed)
        file.write_text(json.dumps([score, time.perf_counter() - began]))
        print(file.stem, file.read_text(), file=sys.stderr, flush=True)
    return json.loads(file.read_text()) if file.exists() else None


def interquartile_mean(values):
    """The mean of the middle half. Each value is taken four times, so that a quarter is a whole number."""
    return float(np.repeat(np.sort(values), 4)[len(values) : 3 * len(values)].mean())


def report(folder, recipe, tasks, seeds):
    titles = ("Frames", "Reference", "Each seed", "Share", "Most seconds", "SB3's defaults", "Its share")
    print_row(f"`{recipe}`", *titles, header=True)
    shares = {}
    for task in tasks:
        floor, cells = result(folder, "random", recipe, task, 1)[0], []
        for side in ("toolkit", "sb3"):
            found = [own for seed in seeds if (own := result(folder, side, recipe, task, seed, False))]
            own = [(score - floor) / (task.reference - floor) for score, _ in found]
            shares.setdefault((side, task.env in HELD_OUT), []).extend(own)
            cells += [
                ", ".join(f"{score:,.4g}" for score, _ in found),
                f"{statistics.mean(own):.2f}" if own else "",
            ]
            cells += [f"{max(seconds for _, seconds in found):.0f}" if found else ""] * (side == "toolkit")
        name = task.env + ", held out" * (task.env in HELD_OUT)
        print_row(name, f"{task.frames:,}", f"{task.reference:,g} ({task.source})", *cells)
    print()
    for (side, is_held_out), own in shares.items():
        if own:
            kind = "held-out" if is_held_out else "tuning"
            print(f"IQM of {side} on the {kind} tasks: {interquartile_mean(own):.2f}")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(SUITES), help=", ".join(SUITES))
    parser.add_argument("--envs", nargs="+", default=[""], help="beginnings of their ids")
    parser.add_argument("--sides", nargs="*", default=["toolkit", "sb3"], choices=["toolkit", "sb3"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--out", type=Path, help="keep the scores in this folder")
    options = parser.parse_args()
    suites = {
        recipe: [task for task in SUITES[recipe] if task.env.startswith(tuple(options.envs))]
        for recipe in options.recipes
    }
    jobs = [
        (side, recipe, task, seed)
        for seed in options.seeds
        for side in options.sides
        for recipe, tasks in suites.items()
        for task in tasks
        if side == "toolkit" or recipe != "mappo"
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(usable_cpus()) as pool:
        (folder := options.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        list(pool.map(lambda job: result(folder, *job), jobs))
        for recipe, tasks in suites.items():
            report(folder, recipe, tasks, options.seeds)


if __name__ == "__main__":
    main()
