"""Learning from a log: `iql` beside `bc` and d3rlpy, going on in the env, and estimates beside the truth."""

import argparse
import functools
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import toolkit
from tests.bench.measure import print_row, run_python
from toolkit.recipes import csac, ppo
from toolkit.run.result import score_text
from toolkit.store.rows import read_rows

# Each task's frames for the teacher, and for training in the env.
TASKS = {
    "Pendulum-v1": (60_000, 6_000),
    "LunarLanderContinuous-v3": (150_000, 24_000),
    "Hopper-v5": (150_000, 24_000),
}
POLICIES, ROWS_OF_EACH, EPISODES, GAMMA = 5, 10_000, 30, 0.99


def teachers(env, folder):
    """One `ppo` run at each fifth of a budget that is too short to finish the task."""
    files = [folder / f"teacher-{number}.pt" for number in range(1, POLICIES + 1)]
    settings = {"env": env, "preset": "none", "collector": "inline", "lr_schedule": "constant", "threads": 1}
    for number, file in enumerate(files, 1):
        if not file.exists():
            frames = TASKS[env][0] * number // POLICIES
            ppo.train(ppo.Config(**settings, gamma=GAMMA, frames=frames, out=folder / "ppo", resume=True))
            file.write_bytes(max((folder / "ppo/checkpoints").glob("*.pt")).read_bytes())
    return files


def recorded(policy, folder, **options):
    toolkit.evaluate(policy, record=folder / "part.npz", **options)
    return dict(np.load(folder / "part.npz"))


def log_of(env, folder):
    if not (file := folder / "log.npz").exists():
        parts = []
        for seed, policy in enumerate(teachers(env, folder), 1_000):
            episodes = round(ROWS_OF_EACH / toolkit.evaluate(policy, sample=True)["length_mean"])
            parts.append(recorded(policy, folder, episodes=episodes, sample=True, seed=seed))
        np.savez(file, **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    return file


def mean_return(arrays, gamma=1.0):
    ends = np.flatnonzero(arrays["terminated"] | arrays["truncated"])
    return np.mean([own @ gamma ** np.arange(len(own)) for own in np.split(arrays["rewards"], ends[:-1] + 1)])


def ours(recipe, env, folder, seed):
    with tempfile.TemporaryDirectory() as out:
        flags = f"--env {env} --seed {seed} --threads 1 --eval-every 0 --eval-episodes 1".split()
        files = ["--data", log_of(env, folder), "--out", out]
        took = run_python("-m", "toolkit", "train", recipe, *flags, *files).seconds
        return toolkit.evaluate(out, episodes=EPISODES, seed=100)["return_mean"], took


def peer(env, folder, seed):
    job = json.dumps([env, str(log_of(env, folder)), seed, EPISODES])
    found = run_python("-m", "tests.bench.sides.d3rlpy_iql", job, environment={"OMP_NUM_THREADS": "1"}).output
    return json.loads(found.splitlines()[-1])


def offline(env, folder, seeds, sides=("bc", "iql")):
    print_row(env, "the log", f"{mean_return(np.load(log_of(env, folder))):,.0f}")
    for name in sides:
        side = peer if name == "d3rlpy" else functools.partial(ours, name)
        scores, seconds = zip(*(side(env, folder, seed) for seed in seeds), strict=True)
        print_row(env, name, ", ".join(f"{x:,.0f}" for x in scores), f"{statistics.median(seconds):.0f} s")


def online(env, folder, seeds):
    """The mean of a run's last two evaluations: with no log, and with it for half of the frames."""
    for frames, more in ((TASKS[env][1], {}), (TASKS[env][1] // 2, {"data": log_of(env, folder)})):
        scores = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as out:
                settings = {"env": env, "frames": frames, "eval_every": frames // 10, "threads": 1}
                csac.train(csac.Config(**settings, **more, seed=seed, out=out))
                found = [
                    row["eval_return"]
                    for row in read_rows(Path(out, "metrics.jsonl"))
                    if "eval_return" in row
                ]
            scores.append(f"{statistics.mean(found[-2:]):,.0f}")
        print_row(env, "csac with the log" if more else "csac", f"{frames:,} frames", ", ".join(scores))


def estimates(env, folder, seeds):
    found, truths = [], []
    for policy in teachers(env, folder):
        own = toolkit.evaluate(policy, data=log_of(env, folder), seed=seeds[0])
        truth = mean_return(recorded(policy, folder, episodes=100, seed=100), GAMMA)
        print_row(env, policy.stem, f"{truth:.1f}", score_text(own))
        if own["estimate"] is not None:
            found.append(own)
            truths.append(truth)
    held = sum(
        x["estimate_low"] <= truth <= x["estimate_high"] for x, truth in zip(found, truths, strict=True)
    )
    ranking = spearmanr([own["estimate"] for own in found], truths).statistic
    print_row(env, f"rank correlation {ranking:.2f}", f"{held} of {len(found)} intervals hold the truth")


if __name__ == "__main__":
    parts = {"offline": offline, "online": online, "estimates": estimates}
    parts["peer"] = functools.partial(offline, sides=["d3rlpy"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the logs are kept")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    for part in options.only:
        for task in options.envs:
            parts[part](task, options.folder / task, options.seeds)
