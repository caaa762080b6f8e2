"""How the parallel systems compare with their plain forms. Use a quiet machine."""

import functools
import json
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch

from tests.bench.measure import print_row, run_parts, run_python, spread
from tests.helpers import collect
from toolkit.recipes import ppo, threaded_ac

WALKER = {"env": "BipedalWalker-v3", "preset": "none", "envs": 16, "steps": 128, "hidden": (64, 64)}


def toolkit_collection(collector):
    config, ends = ppo.Config(**WALKER, collector=collector), []
    collect(config, 7, lambda _: ends.append(time.perf_counter()))
    return 6 * config.envs * config.steps / (ends[-1] - ends[0])


def stock_collection():
    """`AsyncBatchedCollector` with its defaults, and a network of the same size."""
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.collectors import AsyncBatchedCollector
    from torchrl.envs import GymEnv
    from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor

    network = torch.nn.Sequential(MLP(24, 8, num_cells=[64, 64]), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    policy = ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=IndependentNormal, return_log_prob=True
    )
    envs = [functools.partial(GymEnv, WALKER["env"])] * WALKER["envs"]
    collector = AsyncBatchedCollector(envs, policy=policy, frames_per_batch=512, total_frames=5 * 512)
    ends = [time.perf_counter() for _ in collector]
    collector.shutdown()
    return 512 * (len(ends) - 1) / (ends[-1] - ends[0])


def training(arguments):
    """Frames a second between the second metrics row and the last but one."""
    with tempfile.TemporaryDirectory() as out:
        flags = [*arguments.split(), "--eval-every", 0, "--save-every", 0, "--eval-episodes", 1, "--out", out]
        run_python("-m", "toolkit", "train", *flags)
        _, first, *_, last, _ = map(json.loads, (Path(out) / "metrics.jsonl").read_text().splitlines())
    return (last["frames"] - first["frames"]) / (last["wall_s"] - first["wall_s"])


def compare(title, sides, rounds):
    speeds = [[measure() for measure in sides.values()] for _ in range(rounds)]
    print_row(title, "Frames a second", "Times the first row", header=True)
    for column, side in enumerate(sides):
        ratios = spread([row[column] / row[0] for row in speeds], ".2f") if column else ""
        print_row(side, spread([row[column] for row in speeds]), ratios)


def server(rounds):
    torch.set_num_threads(1)
    sides = {name: functools.partial(toolkit_collection, name) for name in ("inline", "server")}
    compare("BipedalWalker-v3 collection", {"AsyncBatchedCollector": stock_collection} | sides, rounds)


def threads(rounds):
    line = "threaded_ac --frames 20k --collector"
    compare(
        "Catch",
        {name: functools.partial(training, f"{line} {name}") for name in ("inline", "thread")},
        rounds,
    )


def a3c_workers(rounds):
    """Sixteen envs in each worker, so that every update is the same size."""
    lines = {
        f"--workers {n}": f"a3c --workers {n} --envs {16 * n} --frames {50_000 * n} --compile off"
        for n in (1, 2)
    }
    compare("Navigation", {name: functools.partial(training, line) for name, line in lines.items()}, rounds)


def replay_memory(_):
    with tempfile.TemporaryDirectory() as out:
        config = threaded_ac.Config(frames=80_000, eval_every=0, save_every=0, out=out)
        run, log, sizes = (
            threading.Thread(target=threaded_ac.train, args=(config,)),
            Path(out) / "metrics.jsonl",
            {},
        )
        run.start()
        while run.is_alive():
            sizes.setdefault(
                log.read_text().count("\n") if log.exists() else 0, psutil.Process().memory_info().rss
            )
            time.sleep(0.1)
    print_row("Catch frames (the memory holds 8,000)", "Resident MiB", header=True)
    for row in (2, 12, 25, 38):
        print_row(f"{row * config.log_every:,}", f"{sizes[row] / 2**20:.0f}")


def traffic(_):
    """The bytes that cross between a learner and its workers."""
    print_row("Preset", "Frames in a batch", "Bytes a frame", "Bytes of weights", header=True)
    for preset in ("cartpole", "lunarlander", "walker", "pong"):
        config = ppo.Config(preset=preset, collector="inline")
        model, [collected] = collect(config)
        weights = sum(tensor.nbytes for tensor in model.state_dict().values())
        print_row(preset, collected.frames, collected.batch.bytes() // collected.frames, weights)


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "server": server,
            "threads": threads,
            "a3c": a3c_workers,
            "replay-memory": replay_memory,
            "traffic": traffic,
        },
    )
