"""Speed and memory beside other libraries: same network, settings and envs, in turn. Use a quiet machine."""

import statistics
import tempfile

from tests.bench.measure import print_row, run_parts, run_python, spread
from tests.bench.race import HEADER, race, timed, times
from tests.bench.replay import replay_memory
from tests.bench.to_score import lag, to_score
from tests.bench.workloads import (
    A2C,
    CARTPOLE,
    LANDER,
    LSTM,
    NARROW_SAC,
    PONG,
    SMALLEST_SAC,
    SPREAD,
    WALKER,
    WIDE_SAC,
    Workload,
)
from toolkit.config.presets import presets_of
from toolkit.graphs import has_bfloat16
from toolkit.parallel.processes import usable_cpus

SB3 = ("sb3", [{"threads": 1}, {"threads": 2}, {"vector": "subproc"}])
INLINE = {"collector": "inline"}
ASYNC = [{"collector": "async", "workers": workers} for workers in (1, 2)]
ALL_CORES = {"cores": usable_cpus()}


def steady(rounds):
    print_row(*HEADER, header=True)
    results = {}
    for work in (CARTPOLE, LANDER, WALKER):
        entrants = {
            "SB3": SB3,
            "SBX": ("sb3", [{"library": "sbx"}, {"library": "sbx", "vector": "subproc"}]),
            "stock TorchRL": ("stock", [{}, {"worker": True}]),
            "inline": ("ours", [INLINE]),
            "async": ("ours", ASYNC),
            "async, no C++ compiler": ("ours", [ASYNC[0] | {"compiler": False}]),
            "envs alone, on one core": ("ceiling", [{}]),
            "ceiling": ("ceiling", [ALL_CORES]),
        }
        if work is not CARTPOLE:
            entrants |= {
                "SB3 on EnvPool": ("sb3", [{"vector": "envpool", "threads": n} for n in (1, 2)]),
                "async on EnvPool": ("ours", [options | {"env_backend": "envpool"} for options in ASYNC]),
                "ceiling on EnvPool": ("ceiling", [ALL_CORES | {"envpool": True}]),
            }
        results[work] = race(work, entrants, rounds)
    print()
    print_row(
        "Workload",
        "async, times SBX",
        "Share of the ceiling",
        "inline µs a frame: envs",
        "acting",
        "learning",
        "the rest",
        header=True,
    )
    for work, result in results.items():
        total, envs = (
            statistics.median(1e6 / r["fps"] for r in result[side])
            for side in ("inline", "envs alone, on one core")
        )
        collecting, learning = (
            statistics.median(1e6 * r[part] / (work.batches * work.batch) for r in result["inline"])
            for part in ("collect_s", "learn_s")
        )
        parts = (envs, collecting - envs, learning, total - collecting - learning)
        ratios = (times(result["async"], result[side]) for side in ("SBX", "ceiling"))
        print_row(work.name, *ratios, *(f"{part:.0f}" for part in parts))


def other_algorithms(rounds):
    print_row(*HEADER, header=True)
    race(A2C, {"SB3": SB3, "toolkit": ("ours", [INLINE, ASYNC[0]])}, rounds)
    race(LSTM, {"sb3-contrib": SB3, "toolkit": ("ours", [INLINE, ASYNC[0]])}, rounds)


def pixels(rounds):
    print_row(*HEADER, header=True)
    ours = INLINE | {"vectorized": True}
    entrants = {
        "SB3": ("sb3", [{"threads": 2, "vector": name} for name in ("ale", "subproc")]),
        "toolkit": ("ours", [ours, ours | {"threads": 2}, ours | {"ranks": 2}]),
    }
    if has_bfloat16():
        entrants["toolkit, float32"] = ("ours", [ours | {"precision": "float32"}])
    race(PONG, entrants, rounds)


def agents(rounds):
    print_row(*HEADER, header=True)
    entrants = {
        "stock TorchRL": ("stock_team", [{}, {"workers": 2}, {"parallel": True}]),
        "toolkit": ("ours", [{"collector": name, "workers": 2} for name in ("sync", "async")]),
    }
    race(SPREAD, entrants, rounds)


def off_policy(rounds):
    print_row(*HEADER, header=True)
    ours, results = [INLINE, ASYNC[0]], {}
    for work in (SMALLEST_SAC, NARROW_SAC, WIDE_SAC):
        entrants = {
            "SB3": ("sb3", SB3[1][:2]),
            "SBX": ("sb3", [{"library": "sbx"}]),
            "RLtools": ("rl_tools", [{"blas": True}, {"blas": False}] if work.width == 64 else [{}]),
            "ceiling": ("ceiling", [ALL_CORES | {"library": "torch"}]),
            "toolkit, default flags": ("ours", [{}]),
            "toolkit": ("ours", ours),
        }
        if work is WIDE_SAC and has_bfloat16():
            entrants["toolkit, float32"] = ("ours", [{"precision": "float32"}])
        results[work] = race(work, entrants, rounds)
    print()
    print_row("Workload", "Side", "Times SBX", "Times RLtools", "Share of the ceiling", header=True)
    for work, result in results.items():
        for side in (side for side in result if side.startswith("toolkit")):
            others = ("SBX", "RLtools", "ceiling")
            print_row(work.name, side, *(times(result[side], result[other]) for other in others))


def throughput(rounds):
    """The preset has other settings than SB3's workload. `make scores` shows that it solves the task."""
    preset = presets_of("ppo")["cartpole-throughput"]
    settings = {name: value for name, value in preset.items() if name != "frames"}
    work = Workload(
        "", *(preset[name] for name in ("env", "envs", "steps", "minibatch", "epochs")), batches=60
    )
    results = [(timed(CARTPOLE, "sb3", {"threads": 2}), timed(work, "ours", settings)) for _ in range(rounds)]
    peer, ours = zip(*results, strict=True)
    print_row("SB3 on the CartPole workload", "cartpole-throughput", "Times SB3's", header=True)
    print_row(*(spread([r["fps"] for r in side]) for side in (peer, ours)), times(ours, peer))


def whole_sb3(frames, **options):
    code = "from tests.bench.sides.sb3 import train; from tests.bench.workloads import CARTPOLE as work; "
    return run_python("-c", f"{code}train(work, -(-{frames} // work.batch), threads=2)", **options)


def whole_toolkit(frames, flags, **options):
    work = CARTPOLE
    line = "train ppo --preset published --device cpu --eval-every 0 --eval-episodes 1"
    line += f" --env {work.env}"
    line += f" --envs {work.envs} --steps {work.steps} --minibatch {work.minibatch} --epochs {work.epochs}"
    with tempfile.TemporaryDirectory() as out:
        return run_python("-m", "toolkit", *f"{line} --frames {frames} {flags} --out".split(), out, **options)


def memory(rounds):
    print_row("20k CartPole frames", "Peak MiB, all processes", header=True)
    print_row("SB3", f"{whole_sb3(20_000, memory=True).peak_mib:.0f}")
    whole_toolkit(1, "--collector inline --compile on")  # fills the cache
    for flags in ("--collector inline", "--collector inline --envs 80", "--collector async"):
        print_row(flags, f"{whole_toolkit(20_000, f'{flags} --compile on', memory=True).peak_mib:.0f}")


def more_envs(rounds):
    works = (CARTPOLE, CARTPOLE._replace(envs=80, batches=6))
    few, many = zip(*([timed(work, "ours", INLINE) for work in works] for _ in range(rounds)), strict=True)
    print_row("Frames a second inline, 8 envs", "80 envs", "Ratio", header=True)
    print_row(*(spread([r["fps"] for r in side]) for side in (few, many)), times(many, few))


if __name__ == "__main__":
    # Whole processes come first, while no other holds libraries that they could share.
    parts = (
        to_score,
        lag,
        memory,
        steady,
        other_algorithms,
        pixels,
        agents,
        off_policy,
        replay_memory,
        throughput,
        more_envs,
    )
    run_parts(__doc__, {part.__name__.replace("_", "-"): part for part in parts})
