"""Chaos: kill each recipe at random moments. Soak: run each for long, and watch what it holds."""

import contextlib
import itertools
import json
import os
import random
import statistics
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from pathlib import Path

import psutil

from tests.bench.measure import print_row, run_parts
from toolkit.cli import main
from toolkit.parallel import forkserver

KILLS = 20
# Each trains on CartPole-v1. The soak runs ten times the 100,000 frames that PPO needs for it.
RECIPES = {
    "ppo": "--workers 2",
    "threaded_ac": "",
    "reinforce": "--ranks 2 --stop-at 999",
    "a2c": "--ranks 2",
    "a3c": "--workers 2",
}


def train(arguments, tag):
    os.environ["CHAOS"] = tag  # marks every process that this one starts
    # A real command has a tracker of its own, which removes its semaphores when it dies.
    resource_tracker._resource_tracker._fd = resource_tracker._resource_tracker._pid = None
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    main(arguments)


def start(recipe, out, flags, tag=""):
    """The `toolkit` command, in a process that has torch imported already: a hundred imports take minutes."""
    line = f"train {recipe} --env CartPole-v1 {RECIPES[recipe]} --eval-every 0 --resume {flags} --out"
    forkserver.start()
    process = forkserver.CONTEXT.Process(target=train, args=([*line.split(), out], tag))
    process.start()
    return process


def tree_of(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def frames_logged(out):
    log = Path(out) / "metrics.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [json.loads(line)["frames"] for line in lines]


def tagged_processes(tag):
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("CHAOS") == tag]


def shared_memory_of(processes):
    """The files in /dev/shm that these processes have mapped, by inode, which is how semaphores show."""
    inodes = set()
    for process in processes:
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            inodes |= {int(line.split()[4]) for line in maps if "/dev/shm/" in line}
    return inodes


def kill_once(recipe, out, tag, in_a_save, generator):
    """Returns whether a save was cut short, and the shared memory that the run held."""
    checkpoints = Path(out) / "checkpoints"
    before = max(checkpoints.glob("*.pt"), default=None)
    process = start(recipe, out, "--frames 1e9 --save-every 1 --log-every 0 --compile off", tag)
    while max(checkpoints.glob("*.pt"), default=None) == before:
        if not process.is_alive():
            raise RuntimeError(f"{recipe} did not resume: exit status {process.exitcode}")
        time.sleep(0.02)
    held = shared_memory_of(tree_of(process))
    time.sleep(generator.uniform(0, 0.3))
    while in_a_save and not any(checkpoints.glob(".*.partial")) and process.is_alive():
        time.sleep(0.0005)
    process.kill()
    process.join()
    return any(checkpoints.glob(".*.partial")), held


def chaos_row(recipe):
    tag, generator = uuid.uuid4().hex, random.Random(0)
    with tempfile.TemporaryDirectory() as out:
        cut, held = zip(*(kill_once(recipe, out, tag, n % 2, generator) for n in range(KILLS)), strict=True)
        start(recipe, out, f"--frames {frames_logged(out)[-1] + 2000} --compile off", tag).join()
        status, frames = json.loads((Path(out) / "summary.json").read_text())["status"], frames_logged(out)
    _, alive = psutil.wait_procs(tagged_processes(tag), timeout=10)
    files = {entry.inode() for entry in os.scandir("/dev/shm")} & set().union(*held)
    repeated = sum(later <= earlier for earlier, later in itertools.pairwise(frames))
    return recipe, KILLS, sum(cut), status, repeated, len(alive), len(files)


def soak_row(recipe):
    """Compares frames from 20% to 40% of the run with those from 78% to 98%."""
    usual, samples = 100_000, []
    with tempfile.TemporaryDirectory() as out:
        process = start(recipe, out, f"--frames {10 * usual}")
        while process.is_alive():
            with contextlib.suppress(psutil.Error, IndexError):
                usage = [
                    (p.memory_info().rss / 2**20, p.num_fds(), sum(p.cpu_times()[:2]))
                    for p in tree_of(process)
                ]
                samples.append((frames_logged(out)[-1], *map(sum, zip(*usage, strict=True))))
            time.sleep(1)
    if process.exitcode:
        raise RuntimeError(f"{recipe} failed: exit status {process.exitcode}")
    figures = []
    for first in (2 * usual, 7.8 * usual):
        frames, memory, files, cpu = zip(
            *(s for s in samples if first <= s[0] < first + 2 * usual), strict=True
        )
        speed = (frames[-1] - frames[0]) / (cpu[-1] - cpu[0])
        figures.append((statistics.median(memory), statistics.median(files), speed))
    return (
        recipe,
        f"{10 * usual:,}",
        *(f"{early:,.0f}, then {late:,.0f}" for early, late in zip(*figures, strict=True)),
    )


def table(make_row, *header):
    print_row(*header, header=True)
    with ThreadPoolExecutor(len(RECIPES)) as pool:
        for row in pool.map(make_row, RECIPES):
            print_row(*row)


def chaos(_):
    table(
        chaos_row,
        "Recipe",
        "Kills",
        "In a save",
        "Ends as",
        "Repeated rows",
        "Processes left",
        "Shared memory left",
    )


def soak(_):
    table(soak_row, "Recipe", "Frames", "Resident MiB", "Open files", "Frames a CPU second")


if __name__ == "__main__":
    run_parts(__doc__, {"chaos": chaos, "soak": soak})
