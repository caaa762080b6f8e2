"""Trains presets through the command line and scores them. `make scores ARGS="ppo-acrobot"` picks some."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.measure import print_row

HIDDEN = "--env toolkit/PendulumNoVelocity-v0 --frames 20k"
UNSCALED = "--no-normalize --no-normalize-rewards --warm-up 1000"
# name: (arguments of `toolkit train`, the score to reach)
CASES = {
    "ppo-cartpole-async": ("ppo --env CartPole-v1", 475),
    "ppo-cartpole-sync": ("ppo --env CartPole-v1 --collector sync", 475),
    "ppo-cartpole-inline": ("ppo --env CartPole-v1 --collector inline", 475),
    "ppo-acrobot": ("ppo --env Acrobot-v1", -90),
    "ppo-pendulum": ("ppo --env Pendulum-v1", -200),
    "ppo-lunarlander": ("ppo --env LunarLander-v3", 240),
    "ppo-walker": ("ppo --preset walker", 290),
    "ppo-envpool-walker": ("ppo --preset walker-envpool", 300),
    "ppo-throughput": ("ppo --preset cartpole-throughput", 475),
    "ppo-mujoco-hopper": ("ppo --env Hopper-v5", 2400),
    "ppo-mujoco-walker2d": ("ppo --env Walker2d-v5", 3500),
    "ppo-mujoco-halfcheetah": ("ppo --env HalfCheetah-v5", 5800),
    "sac-pendulum": ("sac", -155),
    "sac-mountaincar": ("sac --env MountainCarContinuous-v0", 94),
    "sac-walker": ("sac --env BipedalWalker-v3", 310),
    "sac-halfcheetah": ("sac --env HalfCheetah-v5", 9535),
    "td3-pendulum": ("td3", -155),
    "dqn-cartpole": ("dqn", 500),
    "dqn-memory": ("dqn --env toolkit/CartPoleNoVelocity-v0 --frames 100k --core gru", 400),
    "dqn-no-memory": ("dqn --env toolkit/CartPoleNoVelocity-v0 --frames 100k", 0),
    "sac-memory": (f"sac {HIDDEN} --preset published --core gru", -250),
    "sac-no-memory": (f"sac {HIDDEN} --preset published", -2000),
    "td3-memory": (f"td3 {HIDDEN} {UNSCALED} --core gru", -250),
    "td3-no-memory": (f"td3 {HIDDEN} {UNSCALED}", -2000),
    "threaded-catch": ("threaded_ac", 0.8),
    "threaded-adagrad": ("threaded_ac --preset catch-adagrad", 0.8),
    "threaded-cartpole": ("threaded_ac --env CartPole-v1", 475),
    "reinforce-cartpole": ("reinforce", 195),
    "reinforce-longer": ("reinforce --preset cartpole-v1", 475),
    "ppo-pong": ("ppo --preset pong-small", 18),
    "ppo-minatar": ("ppo --preset minatar", 10),
    "mappo-spread": ("mappo --preset spread", -14),
    "ppo-memory": ("ppo --preset cartpole-memory", 475),
    "ppo-taxi": ("ppo --preset taxi", 7),
    "ppo-minigrid": ("ppo --preset minigrid", 0.9),
    "a2c-series": ("a2c --ranks 2", 0.9 * 33),
    "a2c-no-memory": ("a2c --ranks 2 --core mlp", 0),
    "a2c-cartpole": ("a2c --env CartPole-v1 --collector async", 475),
    "a3c-cartpole": ("a3c --env CartPole-v1", 475),
}


def toolkit(*arguments):
    command = [sys.executable, "-m", "toolkit", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def score(name, seed, folder):
    out = folder / f"{name}-{seed}"
    began = time.perf_counter()
    toolkit("train", *shlex.split(CASES[name][0]), "--seed", seed, "--out", out)
    seconds = time.perf_counter() - began
    episodes = 200 if name in ("sac-pendulum", "td3-pendulum") else 100
    scores = json.loads(toolkit("eval", out, "--episodes", episodes, "--json", "--trust-code"))
    summary = json.loads((out / "summary.json").read_text())
    return scores["return_mean"], summary["frames"], summary["epochs"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="beginnings of: " + ", ".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    print_row(
        "Case", "Most frames", "Most batches", "Each seed", "Mean", "Target", "Most seconds", header=True
    )
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in CASES if name.startswith(tuple(options.names))):
            runs = [score(name, seed, options.out or Path(scratch)) for seed in options.seeds]
            returns, frames, batches, seconds = zip(*runs, strict=True)
            mean, target = statistics.mean(returns), CASES[name][1]
            missed |= mean < target
            each = ", ".join(f"{value:.4g}" for value in returns)
            cells = [
                name,
                f"{max(frames):,}",
                max(batches),
                each,
                f"{mean:.4g}",
                target,
                f"{max(seconds):.0f}",
            ]
            print_row(*cells)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
