"""A population against a random search: PPO on CartPole-v1, from one poor range and with equal frames."""

import json
import statistics
import tempfile
from pathlib import Path

import toolkit
from tests.bench.measure import print_row
from toolkit.recipes import ppo

SIZE, EVERY = 4, 20_480
RANGES = {"lr": "1e-6:3e-5:log", "entropy": "1e-3:0.3:log"}
SETTINGS = {
    "preset": "published",
    "normalize": True,
    "env": "CartPole-v1",
    "frames": 8 * EVERY,
    "collector": "inline",
    "envs": 16,
}
SETTINGS |= {
    "steps": 64,
    "minibatch": 256,
    "epochs": 4,
    "normalize": False,
    "eval_every": 0,
    "eval_sample": True,
}


def fresh_score(run):
    """On other episodes than those that picked it."""
    return toolkit.evaluate(run, episodes=100, sample=True)["return_mean"]


def both(seed, out):
    options = {"population": SIZE, "evolve": RANGES, "every": EVERY, "seeds": [seed], "out": out / "evolved"}
    [winner] = toolkit.sweep(ppo, **options, **SETTINGS).runs
    history = json.loads((out / f"evolved/population-{seed}/population.json").read_text())
    # The search has the population's own first draws, so they differ only by the copying.
    draws = [member["settings"] for member in history["rounds"][0]]
    runs = [
        ppo.train(ppo.Config(**SETTINGS | own, seed=seed, out=out / f"{seed}-{i}"))
        for i, own in enumerate(draws)
    ]
    best = max(runs, key=lambda run: run.evaluation["return_mean"])
    return fresh_score(winner["path"]), fresh_score(best)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        scores = zip(*(both(seed, Path(scratch)) for seed in (1, 2, 3)), strict=True)
    print_row("Method", "Each seed", "Mean", header=True)
    for name, own in zip(("population", "random search"), scores, strict=True):
        print_row(name, ", ".join(f"{score:.1f}" for score in own), f"{statistics.mean(own):.1f}")
