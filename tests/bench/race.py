"""Timing several sides on one workload, in turn."""

import functools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

from tests.bench.measure import print_row, spread

HEADER = ("Workload", "Side", "Its best options", "Frames a second", "Times the first", "Cores busy")


@functools.cache
def _process(side, library):
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115
    command = [sys.executable, "-m", "tests.bench.sides", side]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
    ), log


def timed(work, side, options):
    """The whole loop's speed after a warm-up, and how many cores were busy meanwhile."""
    process, log = _process(side, options.get("library"))
    # Workers run ahead while the update compiles, so a second warm-up batch uses up that lead.
    warm_up = 2 if side == "ours" or options.get("worker") or "library" in options else 1
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append((time.time(), psutil.cpu_times().idle))

    threading.Thread(target=sample).start()
    try:
        print(json.dumps([work, warm_up + work.batches, options]), file=process.stdin, flush=True)
        answer = process.stdout.readline()
    finally:
        done.set()
    if not answer:
        log.seek(0)
        raise RuntimeError(f"{side} failed with {options}:\n{log.read()[-3000:]}")
    result = json.loads(answer)
    first, last = result["ends"][warm_up - 1], result["ends"][-1]
    [idle] = np.diff(np.interp([first, last], *zip(*samples, strict=True)))
    return result | {
        "fps": work.batches * work.batch / (last - first),
        "busy": psutil.cpu_count() - idle / (last - first),
    }


def race(work, entrants, rounds, seconds=math.inf):
    """`entrants` maps a label to a side and its choice of options. Returns each one's rounds.

    After the first round, one that would end later than `seconds` from now is left out.
    """
    best, results, deadline = {}, [], time.monotonic() + seconds
    for label, (side, choices) in entrants.items():
        speeds = [timed(work, side, choice)["fps"] for choice in choices] if len(choices) > 1 else [0]
        best[label] = (side, choices[np.argmax(speeds)])
    while len(results) < rounds:
        began = time.monotonic()
        results.append({label: timed(work, *entry) for label, entry in best.items()})
        if len(results) < rounds and 2 * time.monotonic() - began > deadline:
            print(f"{work.name}: time allowed {len(results)} of {rounds} rounds.", file=sys.stderr)
            break
    by_label = {label: [result[label] for result in results] for label in best}
    first = next(iter(by_label.values()))
    for label, own in by_label.items():
        options = " ".join(f"{name}={value}" for name, value in best[label][1].items())
        if not own[0].get("compiled", True) and best[label][1].get("compile", "on") == "on":
            options += " (it did not compile)"
        busy = f"{statistics.median(result['busy'] for result in own):.1f}"
        ratios = "" if own is first else times(own, first)
        print_row(work.name, label, options, spread([result["fps"] for result in own]), ratios, busy)
    return by_label


def times(own, other):
    return spread([a["fps"] / b["fps"] for a, b in zip(own, other, strict=True)], ".2f")
