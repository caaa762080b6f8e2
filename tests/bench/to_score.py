"""The race: seconds from starting a process until its last 20 training episodes average a score."""

import argparse
import contextlib
import itertools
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

SEEDS = (1, 2, 3)
PEERS = {"SB3": "stable_baselines3", "SBX": "sbx"}
CAP = 10  # a peer is stopped at this many times the toolkit's median
SETTINGS = ("preset", "zoo", "defaults")


class Task(NamedTuple):
    recipe: str
    env: str
    score: float
    flags: tuple
    zoo: dict  # RL Zoo's settings, for each algorithm that the peers try


_CARTPOLE = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
_CARTPOLE |= {"learning_rate": 1e-3, "clip_range": 0.2, "linear": ["learning_rate", "clip_range"]}
_LANDER = {"n_envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98}
_MUJOCO = {"normalize": True, "n_steps": 512, "activation": "relu"}
_MUJOCO |= {"policy_kwargs": {"net_arch": [256, 256], "log_std_init": -2, "ortho_init": False}}
_HOPPER = {"batch_size": 32, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99, "learning_rate": 9.81e-5}
_HOPPER |= {"ent_coef": 0.0023, "max_grad_norm": 0.7, "vf_coef": 0.836}
_CHEETAH = {"batch_size": 64, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.92, "learning_rate": 2.06e-5}
_CHEETAH |= {"ent_coef": 0.0004, "clip_range": 0.1, "max_grad_norm": 0.8, "vf_coef": 0.581}
_SAC, _NO_PRESET = {"sac": {"learning_starts": 10_000}}, ("--preset", "none")
TASKS = {
    "lunarlander": Task("ppo", "LunarLander-v3", 200, _NO_PRESET, {"ppo": _LANDER | {"ent_coef": 0.01}}),
    "hopper": Task("csac", "Hopper-v5", 2_500, (), {"ppo": _MUJOCO | _HOPPER} | _SAC),
    "halfcheetah": Task(
        "csac", "HalfCheetah-v5", 6_000, ("--frames", "200k"), {"ppo": _MUJOCO | _CHEETAH} | _SAC
    ),
    "cartpole-preset": Task("ppo", "CartPole-v1", 475, (), {"ppo": _CARTPOLE | {"frames": 100_000}}),
    "lunarlander-preset": Task("ppo", "LunarLander-v3", 200, (), {"ppo": _LANDER | {"ent_coef": 0.01}}),
    "pendulum-preset": Task(
        "sac", "Pendulum-v1", -200, (), {"sac": {"learning_rate": 1e-3, "frames": 20_000}}
    ),
}


def preset_settings(algorithm, env):
    """The toolkit's preset for the env, or else its defaults, in SB3's words."""
    from toolkit.recipes import ppo, sac

    own = {"ppo": ppo, "sac": sac}[algorithm].Config(env=env)
    both = {"n_envs": own.envs, "batch_size": own.minibatch, "gamma": own.gamma, "learning_rate": own.lr}
    both |= {"frames": own.frames, "normalize": own.normalize, "policy_kwargs": {"net_arch": own.hidden}}
    if algorithm == "sac":
        updates = round(own.replay_ratio * own.envs * own.steps / own.minibatch)
        both |= {"train_freq": own.steps, "gradient_steps": updates, "learning_starts": own.warm_up}
        return both | {"ent_coef": f"auto_{own.temperature}", "tau": own.tau, "buffer_size": own.replay_size}
    schedules = {"learning_rate": own.lr_schedule, "clip_range": own.clip_schedule}
    both |= {"linear": [name for name, kind in schedules.items() if kind == "linear"], "clip_range": own.clip}
    both["policy_kwargs"]["log_std_init"] = own.log_std
    both |= {"n_steps": own.steps, "n_epochs": own.epochs, "gae_lambda": own.gae_lambda}
    return both | {"ent_coef": own.entropy, "activation": own.activation[0]}


def set_ups(task, kinds):
    """What a peer may enter with, by name. The likeliest to win come first."""
    found = {}
    for algorithm, zoo in task.zoo.items():
        every = {"preset": preset_settings(algorithm, task.env), "zoo": zoo, "defaults": {}}
        found |= {f"{algorithm} {kind}": (algorithm, own) for kind, own in every.items()}
    return {name: own for name, own in found.items() if name in kinds or name.split()[1] in kinds}


def run(library, task, seed, options, cache, limit=math.inf):
    """Seconds and frames. Both are infinite if the score is not reached within the budget, or the `limit`."""
    job = json.dumps([library, task.recipe, task.env, task.score, seed, options])
    caches = {"XDG_CACHE_HOME": cache, "JAX_COMPILATION_CACHE_DIR": cache}
    environment = os.environ | caches | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command, began = [sys.executable, "-m", "tests.bench.sides.racer", job], time.time()
    timeout = None if limit == math.inf else limit
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
        if done.stdout:
            reached, frames = json.loads(done.stdout.splitlines()[0])
            return reached - began, frames
        if done.returncode:
            raise RuntimeError(f"{library} failed:\n{done.stderr[-3000:]}")
    return math.inf, math.inf


def ours(task, seed, cache, *flags):
    with tempfile.TemporaryDirectory() as out:
        return run("toolkit", task, seed, [*task.flags, *flags, "--out", out], cache)


def race(task, warm, seeds, kinds):
    """Each side's results by seed, and each peer's best set-up."""
    (name, (algorithm, first)), *others = set_ups(task, kinds).items()
    for_peers = task._replace(recipe=algorithm)
    run(
        "sbx", for_peers, 0, first | {"frames": first.get("learning_starts", 0) + 100}, warm
    )  # fills its cache
    ours(task, 0, warm, "--time-limit", "5", "--compile", "on", *["--warm-up", "0"] * (task.recipe != "ppo"))
    is_short = task.recipe != "csac"  # else the seconds of compiling do not show
    results, settings = (
        {side: [] for side in ("warm", *["cold"] * is_short, *PEERS)},
        dict.fromkeys(PEERS, name),
    )
    if task.recipe == "sac":
        run("rltools", task, 0, task.zoo["sac"], warm)  # compiles it
        results["RLtools"] = []
    for seed in seeds:
        results["warm"].append(ours(task, seed, warm))
        if is_short:
            with tempfile.TemporaryDirectory() as empty:
                results["cold"].append(ours(task, seed, empty))
        for side, library in PEERS.items():
            results[side].append(run(library, for_peers, seed, first, warm, CAP * median(results["warm"])))
        if "RLtools" in results:
            results["RLtools"].append(run("rltools", task, seed, task.zoo["sac"], warm))
        print(task.env, seed, {side: own[-1] for side, own in results.items()}, file=sys.stderr, flush=True)
    for (side, library), (name, (algorithm, own)) in itertools.product(PEERS.items(), others):
        to_beat, tried = min(median(results[side]), CAP * median(results["warm"])), []
        for seed in seeds:  # once most seeds are slower than that, the rest cannot matter
            if sum(seconds > to_beat for seconds, _ in tried) <= len(seeds) // 2:
                tried.append(run(library, task._replace(recipe=algorithm), seed, own, warm, to_beat))
        print(task.env, side, name, tried, file=sys.stderr, flush=True)
        if median(tried) < to_beat:
            results[side], settings[side] = tried, name
    return results, settings


def median(results):
    return statistics.median(seconds for seconds, _ in results)


def times(peer, own):
    ratio = median(peer) / median(own)
    return "past its cap or budget" if ratio == math.inf else f"{ratio:.2f}"


def to_score(_, names=tuple(TASKS), seeds=SEEDS, kinds=SETTINGS):
    print_row("Task", "Side", "Settings", "Seconds", "Frames", "Times SB3", "Times SBX", header=True)
    with tempfile.TemporaryDirectory() as warm:
        for name in names:
            results, settings = race(TASKS[name], warm, seeds, kinds)
            for side, own in results.items():
                seconds, frames = zip(*own, strict=True)
                ratios = [times(results[peer], own) for peer in PEERS]
                print_row(name, side, settings.get(side, ""), spread(seconds, ".1f"), spread(frames), *ratios)


def lag(_):
    """Frames to the score with the default collector, and with one that does not act ahead."""
    task = TASKS["lunarlander-preset"]
    print_row("Collector", "Frames", "Times sync's", header=True)
    with tempfile.TemporaryDirectory() as cache:
        choices = {
            "sync": ["--collector", "sync"],
            "async": [],
            "async, uncorrected": ["--no-lag-correction"],
        }
        frames = {
            name: [ours(task, seed, cache, *flags)[1] for seed in range(1, 6)]
            for name, flags in choices.items()
        }
    for name, own in frames.items():
        print_row(name, spread(own), f"{statistics.median(own) / statistics.median(frames['sync']):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument(
        "--settings", nargs="+", default=SETTINGS, help="the peers', such as zoo or 'ppo preset'"
    )
    options = parser.parse_args()
    to_score(0, options.tasks, options.seeds, options.settings)
