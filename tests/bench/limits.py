"""Hopper with Safety-Gymnasium's cost: 1 for each step above a forward speed."""

import argparse
import tempfile

import gymnasium

import toolkit
from tests.bench.measure import print_row
from toolkit.recipes import ppo_lagrangian

FASTEST, LIMIT, FRAMES, ENOUGH = 0.7402, 25, 2_000_000, 1_550


class SpeedLimit(gymnasium.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": float(info["x_velocity"] > FASTEST)}


def slow_hopper():
    return SpeedLimit(gymnasium.make("Hopper-v5"))


def report(seed):
    with tempfile.TemporaryDirectory() as out:
        settings = {"cost_limit": LIMIT, "frames": FRAMES, "stop_at": ENOUGH, "stop_on": "eval"}
        result = ppo_lagrangian.train(ppo_lagrangian.Config(env=slow_hopper, **settings, seed=seed, out=out))
        which = "best" if result.kept_limits else "last"
        scores = toolkit.evaluate(result, checkpoint=which, episodes=50, seed=100)
    print_row(seed, f"{result.frames:,}", which, f"{scores['return_mean']:,.0f}", f"{scores['cost']:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    seeds = parser.parse_args().seeds
    print_row("Seed", "Frames", "Checkpoint", "Return", "Cost", header=True)
    for seed in seeds:
        report(seed)
