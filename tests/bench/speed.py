"""PPO against Stable-Baselines3: same network, settings and envs, run in turn. Use a quiet machine."""

import json
import tempfile
from pathlib import Path

from tests.bench.measure import print_row, run_parts, run_python, spread
from tests.bench.workloads import WARM_UP_BATCHES, WORKLOADS

SB3_CHOICES = [("dummy", 1), ("dummy", 2), ("subproc", 1)]


def run_sb3(work, frames, choice, **options):
    measured = run_python("-m", "tests.bench.sb3_ppo", work.env, frames, *choice, **options)
    return measured, json.loads(measured.output)


def run_toolkit(work, frames, collector, compile="on", **options):
    with tempfile.TemporaryDirectory() as out:
        flags = f"--preset none --no-normalize --device cpu --eval-every 0 --eval-episodes 1 --env {work.env}"
        flags += (
            f" --envs {work.envs} --steps {work.steps} --minibatch {work.minibatch} --epochs {work.epochs}"
        )
        flags += f" --frames {frames} --collector {collector} --compile {compile}"
        measured = run_python("-m", "toolkit", "train", "ppo", *flags.split(), "--out", out, **options)
        rows = (Path(out) / "metrics.jsonl").read_text().splitlines()
    return measured, [json.loads(row)["wall_s"] for row in rows]


def steady_fps(run, work, how):
    """Timed from the end of the warm-up. One more batch follows, because the last one is evaluated."""
    # Async workers run ahead while the update compiles, so the warm-up also uses up their head start.
    _, ends = run(work, (WARM_UP_BATCHES + work.batches + 1) * work.batch, how)
    return work.batches * work.batch / (ends[-2] - ends[WARM_UP_BATCHES - 1])


def steady(rounds):
    print_row("Workload", "Side", "Frames a second", "Times SB3's", header=True)
    for work in WORKLOADS.values():
        best = max(SB3_CHOICES, key=lambda choice: steady_fps(run_sb3, work, choice))
        sides = {f"SB3 ({best[0]}, threads={best[1]})": (run_sb3, best)}
        sides |= {collector: (run_toolkit, collector) for collector in ("inline", "async")}
        speeds = [[steady_fps(run, work, how) for run, how in sides.values()] for _ in range(rounds)]
        for column, side in enumerate(sides):
            ratios = [row[column] / row[0] for row in speeds]
            print_row(
                work.env,
                side,
                spread([row[column] for row in speeds]),
                spread(ratios, ".2f") if column else "",
            )


def whole_process(rounds):
    work, seconds = WORKLOADS["CartPole-v1"], {}
    for _ in range(rounds):
        seconds.setdefault("SB3", []).append(run_sb3(work, 100_000, SB3_CHOICES[0])[0].seconds)
        with tempfile.TemporaryDirectory() as cache:
            for side in ("async, cold compile cache", "async, warm cache", "inline, warm cache"):
                environment = {"TORCHINDUCTOR_CACHE_DIR": cache}
                measured, _ = run_toolkit(work, 100_000, side.split(",")[0], "auto", environment=environment)
                seconds.setdefault(side, []).append(measured.seconds)
    print_row("100k CartPole frames", "Seconds for the whole process", header=True)
    for side, values in seconds.items():
        print_row(side, spread(values, ".1f"))


def memory(_):
    work = WORKLOADS["CartPole-v1"]
    run_toolkit(work, work.batch, "inline")  # fills the compile cache
    print_row("20k CartPole frames", "Peak MiB, all processes", header=True)
    print_row("SB3", f"{run_sb3(work, 20_000, SB3_CHOICES[0], memory=True)[0].peak_mib:.0f}")
    for collector in ("inline", "async"):
        print_row(collector, f"{run_toolkit(work, 20_000, collector, memory=True)[0].peak_mib:.0f}")


if __name__ == "__main__":
    run_parts(__doc__, {"steady": steady, "whole-process": whole_process, "memory": memory})
