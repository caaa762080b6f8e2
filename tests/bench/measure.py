"""Running one command and measuring it."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil


class Measured(NamedTuple):
    output: str
    seconds: float
    peak_mib: float


def run_python(*arguments, environment=None, memory=False):
    """Memory is the peak proportional set size summed over the process tree. Sampling it costs time."""
    command = [sys.executable, *map(str, arguments)]
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(command, stdout=output, stderr=errors, env=os.environ | (environment or {}))
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in tree))
            time.sleep(0.2)
        process.wait()
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            print(errors.read(), file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, command)
        return Measured(output.read(), seconds, peak / 2**20)


def spread(values, form=",.0f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + " --- |" * len(cells))


def run_parts(description, parts):
    """A benchmark's command line. Each part is called with the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options.rounds)
        print()
