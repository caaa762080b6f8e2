"""Chaos: kill each recipe at random moments. Soak: run each for long, and watch what it holds.

Memory: stop runs with a paged replay memory, by kills and by full disks, and count the frames that are left.
"""

import contextlib
import functools
import itertools
import json
import multiprocessing.process
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker, util
from pathlib import Path

import numpy as np
import psutil
from gymnasium.spaces import Box

from tests.bench.measure import print_row, run_parts
from tests.tiny_envs import Counter
from toolkit.cli import main
from toolkit.parallel import forkserver
from toolkit.store.checkpoint import read_checkpoint
from toolkit.store.folder import RunFolder

KILLS = 100
SOAKED = [
    "ppo --workers 2",
    "threaded_ac",
    "reinforce --ranks 2 --stop-at 999",
    "a2c --ranks 2",
    "a3c --workers 2",
]
SAC = "sac --env Pendulum-v1 --warm-up 32 --replay-ratio 4 --minibatch 32 --replay-size 2000"
KILLED = [
    *SOAKED,
    *(f"ppo --collector {name} --workers 2" for name in ("sync", "server", "torchrl")),
    SAC,
    f"{SAC} --collector async",
]
# Half are SIGKILL to the main process, and half of those are aimed at a save. The rest go to the whole group.
SIGNALS = [signal.SIGKILL] * 5 + [signal.SIGHUP] * 2 + [signal.SIGTERM] * 2 + [signal.SIGINT]


def train(arguments, tag):
    os.environ["CHAOS"] = tag  # marks every process that this one starts
    os.setsid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    # A real command has a tracker of its own, which removes its semaphores when it dies.
    resource_tracker._resource_tracker._fd = resource_tracker._resource_tracker._pid = None
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    util.spawnv_passfds = functools.partial(spawn_or_fork, util.spawnv_passfds)
    forkserver.start()
    main(arguments)


def spawn_or_fork(spawn, path, command, kept):
    """The command's own fork server is forked too, so that it need not import torch again."""
    if "forkserver" not in command[-1]:
        return spawn(path, command, kept)
    if pid := os.fork():
        return pid
    try:
        for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *kept}:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        exec(command[-1], {})
    finally:
        os._exit(0)


def start(case, out, flags, tag=""):
    """The `toolkit` command, in a process that has torch imported already: a thousand imports take hours."""
    recipe, *own = case.split()
    line = ["train", recipe, "--env", "CartPole-v1", *own, "--eval-every", "0", "--resume", *flags.split()]
    return launch([*line, "--out", out], tag)


def launch(arguments, tag=""):
    forkserver.CONTEXT.set_forkserver_preload(["toolkit.parallel.preload", "matplotlib.figure"])
    process = forkserver.CONTEXT.Process(target=train, args=(arguments, tag))
    process.start()
    # Each start polls all children. Of two threads that poll one process, the second reads 255 as its status.
    multiprocessing.process._children.discard(process)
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


def kill_once(case, out, tag, number, generator):
    """Returns whether a save was cut short, whether anything was lost, and the shared memory that it held."""
    folder, sent = RunFolder(out), SIGNALS[number % len(SIGNALS)]
    before, partials = folder.checkpoints()[-1:], functools.partial(Path(out).glob, "checkpoints/.*.partial")
    process = start(case, out, "--frames 1e9 --save-every 1 --log-every 0 --compile off", tag)
    while (saved := folder.checkpoints()[-1:]) == before:
        if not process.is_alive():
            raise RuntimeError(f"{case} did not resume: exit status {process.exitcode}")
        time.sleep(0.02)
    held = shared_memory_of(tree_of(process))
    time.sleep(generator.uniform(0, 0.3))
    while sent == signal.SIGKILL and number % 2 and not any(partials()) and process.is_alive():
        time.sleep(0.0005)
    (os.kill if sent == signal.SIGKILL else os.killpg)(process.pid, sent)
    process.join(120)
    frames = read_checkpoint(folder.checkpoints()[-1])["frames"]
    is_kept = frames >= int(saved[0].stem) and process.exitcode == (
        -9 if sent == signal.SIGKILL else 128 + sent
    )
    if sent != signal.SIGKILL:
        is_kept &= folder.read_summary()["status"] == "interrupted" and frames >= frames_logged(out)[-1]
    if not is_kept:
        print(
            f"{case}: {sent.name} gave exit status {process.exitcode}, {folder.read_summary()}",
            file=sys.stderr,
        )
        process.kill()
    return any(partials()), not is_kept, held


def chaos_row(case):
    tag, generator = uuid.uuid4().hex, random.Random(0)
    with tempfile.TemporaryDirectory() as out:
        cut, lost, held = zip(*(kill_once(case, out, tag, n, generator) for n in range(KILLS)), strict=True)
        start(case, out, f"--frames {frames_logged(out)[-1] + 500} --compile off", tag).join()
        status, frames = json.loads((Path(out) / "summary.json").read_text())["status"], frames_logged(out)
    _, alive = psutil.wait_procs(tagged_processes(tag), timeout=15)
    files = {entry.inode() for entry in os.scandir("/dev/shm")} & set().union(*held)
    repeated = sum(later <= earlier for earlier, later in itertools.pairwise(frames))
    return (
        f"`{case.replace(SAC, 'sac')}`",
        KILLS,
        sum(cut),
        sum(lost),
        status,
        repeated,
        len(alive),
        len(files),
    )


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


class Wide(Counter):
    """16 KiB a step, so that a page fills every 255 rows."""

    observation_space = Box(-np.inf, np.inf, (4096,))

    def __init__(self):
        super().__init__(length=50)
        self.shown = np.zeros(4096, np.float32)


PAGED = "dqn --env tests.bench.reliability:Wide --hidden 4 --minibatch 8 --replay-ratio 0.5 --warm-up 32"
PAGED += " --replay-size 40000 --compile off --eval-episodes 1 --log-every 16"
MEMORY_STOPS = 30


def saved_steps(out):
    """The last checkpoint's frames, and how many steps of its memory can be read."""
    folder = RunFolder(out)
    checkpoint = folder.last_checkpoint()
    pages = [page for *_, page in checkpoint["tracked"].get("replay", {"pages": []})["pages"]]
    pages = [folder.pages.get(page) if isinstance(page, str) else page for page in pages]
    return checkpoint["frames"], sum(int(page["is_step"].sum()) for page in pages if page)


def stopped_often(name, out, stop):
    """`stop(process, generator)` ends a run that has just saved."""
    generator, folder, frames, faulty = random.Random(0), RunFolder(out), 0, 0
    for _ in range(MEMORY_STOPS):
        before, process = folder.checkpoints()[-1:], start(PAGED, out, "--frames 1e9 --save-every 48")
        while (saved := folder.checkpoints()[-1:]) == before and process.is_alive():
            time.sleep(0.01)
        stop(process, generator)
        frames, steps = saved_steps(out)
        faulty += saved == before or frames < int(saved[0].stem) or steps != frames
    start(PAGED, out, f"--frames {frames + 160}").join()
    return name, MEMORY_STOPS, faulty, folder.read_summary()["status"], *saved_steps(out)


def kill_soon(process, generator):
    time.sleep(generator.uniform(0, 0.3))
    process.kill()
    process.join()


def full_disk_row(disk):
    def stop(process, generator):
        with open(other := Path(disk, "other"), "wb") as file, contextlib.suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - generator.randrange(12 << 20))
        process.join()
        other.unlink()

    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "tmpfs", disk]).returncode:
        return "a full disk: not run, as it needs the right to mount one", *[""] * 5
    try:
        return stopped_often("a full disk", f"{disk}/run", stop)
    finally:
        subprocess.run(["umount", disk], check=True)


def population_row(out):
    """A stop is faulty if any member's last checkpoint lacks a step."""
    line = f"sweep {PAGED} --population 3 --jobs 2 --evolve lr --every 320 --frames 4800 --save-every 48"
    generator, stops, faulty = random.Random(0), 0, 0
    while True:
        process = launch([*line.split(), "--out", out])
        process.join(generator.uniform(2, 8))
        if not process.is_alive():
            break
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        members = [
            folder for folder in Path(out).glob("population-1/member-*/") if RunFolder(folder).checkpoints()
        ]
        stops, faulty = stops + 1, faulty + any(len(set(saved_steps(own))) > 1 for own in members)
    status = "failed" if process.exitcode else "finished"
    return "SIGKILL to a population of 3", stops, faulty, status, *saved_steps(f"{out}/best/seed-1")


def memory(_):
    print_row("Stopped by", "Stops", "Faulty", "Ends as", "Frames", "Frames in its memory", header=True)
    for make_row in (lambda out: stopped_often("SIGKILL", out, kill_soon), full_disk_row, population_row):
        with tempfile.TemporaryDirectory() as out:
            print_row(*make_row(out))


def table(make_row, cases, *header):
    print_row(*header, header=True)
    with ThreadPoolExecutor(len(SOAKED)) as pool:
        for row in pool.map(make_row, cases):
            print_row(*row)


def chaos(_):
    table(
        chaos_row,
        KILLED,
        "Recipe",
        "Kills",
        "In a save",
        "Faulty",
        "Ends as",
        "Repeated rows",
        "Processes left",
        "Shared memory left",
    )


def soak(_):
    table(soak_row, SOAKED, "Recipe", "Frames", "Resident MiB", "Open files", "Frames a CPU second")


if __name__ == "__main__":
    run_parts(__doc__, {"chaos": chaos, "memory": memory, "soak": soak})
