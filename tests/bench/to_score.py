"""The race: seconds from starting a process until its last 20 training episodes average a score."""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from tests.bench.measure import print_row, spread

SEEDS = range(1, 6)


class Task(NamedTuple):
    recipe: str
    env: str
    score: float
    threads: int  # SB3's faster choice
    zoo: dict


_CARTPOLE = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
_CARTPOLE |= {"learning_rate": 1e-3, "clip_range": 0.2, "linear": ["learning_rate", "clip_range"]}
_LANDER = {"n_envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98}
TASKS = {
    "cartpole": Task("ppo", "CartPole-v1", 475, 1, _CARTPOLE | {"frames": 100_000}),
    "lunarlander": Task("ppo", "LunarLander-v3", 200, 1, _LANDER | {"ent_coef": 0.01, "frames": 1_000_000}),
    "pendulum": Task("sac", "Pendulum-v1", -200, 1, {"n_envs": 1, "learning_rate": 1e-3, "frames": 20_000}),
}


def our_settings(task):
    """The toolkit's preset, in SB3's words."""
    from toolkit.recipes import ppo, sac

    own = {"ppo": ppo, "sac": sac}[task.recipe].Config(env=task.env)
    both = {"n_envs": own.envs, "batch_size": own.minibatch, "gamma": own.gamma, "learning_rate": own.lr}
    both |= {"frames": own.frames}
    if task.recipe == "sac":
        updates = round(own.replay_ratio * own.envs * own.steps / own.minibatch)
        both |= {"train_freq": own.steps, "gradient_steps": updates, "learning_starts": own.warm_up}
        return both | {
            "ent_coef": f"auto_{own.temperature}",
            "tau": own.tau,
            "buffer_size": own.replay_size,
            "policy_kwargs": {"net_arch": own.hidden},
        }
    schedules = {"learning_rate": own.lr_schedule, "clip_range": own.clip_schedule}
    both |= {"linear": [name for name, kind in schedules.items() if kind == "linear"], "clip_range": own.clip}
    both |= {"n_steps": own.steps, "n_epochs": own.epochs, "gae_lambda": own.gae_lambda}
    return both | {
        name: value for name, value in {"ent_coef": own.entropy, "normalize": own.normalize}.items() if value
    }


def run(library, task, seed, options, cache, limit=None):
    """Seconds and frames. Both are infinite if the score is not reached within the budget, or the `limit`."""
    job = json.dumps([library, task.recipe, task.env, task.score, seed, options])
    caches = {"XDG_CACHE_HOME": cache, "JAX_COMPILATION_CACHE_DIR": cache}
    environment = os.environ | caches | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command, began = [sys.executable, "-m", "tests.bench.sides.racer", job], time.time()
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=limit)
        if done.stdout:
            reached, frames = json.loads(done.stdout.splitlines()[0])
            return reached - began, frames
        if done.returncode:
            raise RuntimeError(f"{library} failed:\n{done.stderr[-3000:]}")
    return math.inf, math.inf


def ours(task, seed, cache, *flags):
    with tempfile.TemporaryDirectory() as out:
        return run("toolkit", task, seed, [*flags, "--out", out], cache)


def race(task, warm):
    """Each side's results by seed. The peers run with the toolkit's settings, and then with RL Zoo's."""
    first, zoo = (own | {"threads": task.threads} for own in (our_settings(task), task.zoo))
    peers = {"SB3": "stable_baselines3", "SBX": "sbx"}
    run("sbx", task, 0, first | {"frames": first.get("learning_starts", 0) + 100}, warm)  # fills its cache
    ours(task, 0, warm, "--frames", "1", "--compile", "on", *["--warm-up", "0"] * (task.recipe == "sac"))
    results = {side: [] for side in (*peers, "warm", "cold")}
    if task.recipe == "sac":
        run("rltools", task, 0, zoo, warm)  # compiles it
        results["RLtools"] = []
    for seed in SEEDS:
        for side, library in peers.items():
            results[side].append(run(library, task, seed, first, warm))
        if "RLtools" in results:
            results["RLtools"].append(run("rltools", task, seed, zoo, warm))
        results["warm"].append(ours(task, seed, warm))
        with tempfile.TemporaryDirectory() as empty:
            results["cold"].append(ours(task, seed, empty))
        print(task.env, seed, {side: own[-1] for side, own in results.items()}, file=sys.stderr, flush=True)
    settings = dict.fromkeys(results, "the same as RL Zoo's" if zoo == first else "the toolkit's")
    settings["RLtools"] = "its own"
    for side, library in peers.items() if zoo != first else ():
        to_beat, others = median(results[side]), []
        for seed in SEEDS:  # once most seeds are slower than that median, the rest cannot matter
            if sum(seconds > to_beat for seconds, _ in others) <= len(SEEDS) // 2:
                others.append(run(library, task, seed, zoo, warm, None if to_beat == math.inf else to_beat))
        if median(others) < to_beat:
            results[side], settings[side] = others, "RL Zoo's"
    return results, settings


def median(results):
    return statistics.median(seconds for seconds, _ in results)


def to_score(_, names=tuple(TASKS)):
    print_row("Task", "Side", "Settings", "Seconds", "Frames", "Times SB3", "Times SBX", header=True)
    with tempfile.TemporaryDirectory() as warm:
        for name in names:
            results, settings = race(TASKS[name], warm)
            for side, own in results.items():
                seconds, frames = zip(*own, strict=True)
                ratios = [f"{median(results[peer]) / median(own):.2f}" for peer in ("SB3", "SBX")]
                print_row(
                    TASKS[name].env, side, settings[side], spread(seconds, ".1f"), spread(frames), *ratios
                )


def lag(_):
    """Frames to the score with the default collector, and with one that does not act ahead."""
    task = TASKS["lunarlander"]
    print_row("Collector", "Frames", "Times sync's", header=True)
    with tempfile.TemporaryDirectory() as cache:
        choices = {
            "sync": ["--collector", "sync"],
            "async": [],
            "async, uncorrected": ["--no-lag-correction"],
        }
        frames = {
            name: [ours(task, seed, cache, *flags)[1] for seed in SEEDS] for name, flags in choices.items()
        }
    for name, own in frames.items():
        print_row(name, spread(own), f"{statistics.median(own) / statistics.median(frames['sync']):.2f}")


if __name__ == "__main__":
    to_score(0, sys.argv[1:] or tuple(TASKS))
