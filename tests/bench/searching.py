"""What `--search` with no ranges gains over the defaults, on seeds that the search never used."""

import argparse
import statistics
import tempfile
import time

import toolkit
from tests.bench.measure import print_row

TASKS = {"Pendulum-v1": 30_000, "LunarLander-v3": 60_000}
SEEDS, TRIALS = (1, 2, 3, 4, 5), 30


def report(env, side, **options):
    settings = {"env": env, "frames": TASKS[env], "preset": "none", "collector": "inline", "eval_every": 0}
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        result = toolkit.sweep("ppo", out=out, seeds=SEEDS, **settings, **options)
    scores = [run["score"] for run in result.runs]
    chosen = " ".join(f"{name}={value:.3g}" for name, value in (result.best or {}).items())
    figures = (", ".join(f"{score:.0f}" for score in scores), f"{statistics.mean(scores):.0f}")
    print_row(env, side, *figures, f"{time.perf_counter() - began:.0f}", chosen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    tasks = parser.parse_args().tasks
    print_row("Task", "Settings", "Each seed", "Mean", "Seconds", "Chosen", header=True)
    for env in tasks:
        report(env, "defaults")
        report(env, "searched", search=True, trials=TRIALS)
