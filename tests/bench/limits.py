"""Hopper with Safety-Gymnasium's cost: 1 for each step above a forward speed."""

import argparse
import tempfile

import gymnasium

import toolkit
from tests.bench.measure import print_row
from toolkit.recipes import ppo_lagrangian

FASTEST, LIMIT, FRAMES = 0.7402, 25, 2_000_000


class SpeedLimit(gymnasium.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": float(info["x_velocity"] > FASTEST)}


def slow_hopper():
    return SpeedLimit(gymnasium.make("Hopper-v5"))


def report(seed):
    with tempfile.TemporaryDirectory() as out:
        config = ppo_lagrangian.Config(env=slow_hopper, cost_limit=LIMIT, frames=FRAMES, seed=seed, out=out)
        result = ppo_lagrangian.train(config)
        for which in ["last", "best"] if result.kept_limits else ["last"]:
            scores = toolkit.evaluate(result, checkpoint=which, episodes=50, seed=100)
            print_row(
                seed, which, f"{scores['return_mean']:,.0f}", f"{scores['cost']:.1f}", f"{result.wall_s:.0f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    seeds = parser.parse_args().seeds
    print_row("Seed", "Checkpoint", "Return", "Cost", "Seconds", header=True)
    for seed in seeds:
        report(seed)
