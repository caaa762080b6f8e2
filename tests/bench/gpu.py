"""On one GPU: SB3 beside the toolkit, and the size of network at which the GPU passes the CPU."""

import os

import torch

from tests.bench.measure import print_row, run_parts
from tests.bench.race import HEADER, race
from tests.bench.workloads import LANDER, PONG, ROOMS, SAC

DEVICE = os.environ.get("BENCH_DEVICE", "cuda")  # cpu tries the script itself
ON_CARD = {"device": DEVICE}
EAGER = ON_CARD | {"compile": "off"}
GRAPHS = ON_CARD | {"compile": "off", "cuda_graphs": True, "pin_memory": True}


def cnn(rounds):
    server = {"collector": "server"}
    entrants = {
        "SB3": ("sb3", [ON_CARD | {"vector": "subproc", "threads": threads} for threads in (1, 8)]),
        "eager": ("ours", [EAGER | server]),
        "graphs": ("ours", [GRAPHS | server, GRAPHS | {"collector": "async"}]),
    }
    print_row(*HEADER, header=True)
    race(PONG._replace(batches=4), entrants, rounds)


def env_on_device(rounds):
    device = {"collector": "device"}
    entrants = {
        "SB3": ("sb3", [ON_CARD | {"threads": 8}]),
        "eager": ("ours", [EAGER | device]),
        "graphs": ("ours", [GRAPHS | device]),
    }
    print_row(*HEADER, header=True)
    race(ROOMS, entrants, rounds)


def sac(rounds):
    entrants = {
        "SB3": ("sb3", [ON_CARD]),
        "eager": ("ours", [EAGER]),
        "graphs": ("ours", [GRAPHS]),
        "graphs, compiled": ("ours", [GRAPHS | {"compile": "on"}]),
    }
    print_row(*HEADER, header=True)
    race(SAC._replace(batches=4), entrants, rounds)


def crossing(rounds):
    print_row(*HEADER, header=True)
    for width, minibatch in ((64, 64), (64, 512), (256, 64), (256, 512)):
        work = LANDER._replace(name=f"{width}x{width}, minibatch {minibatch}", minibatch=minibatch, epochs=10)
        size = {"hidden": [width] * 2, "collector": "async", "workers": 8}
        race(work, {"CPU": ("ours", [size]), "GPU": ("ours", [GRAPHS | size])}, rounds)


if __name__ == "__main__":
    if DEVICE != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. `make bench` is the benchmark for the CPU.")
    print(torch.cuda.get_device_name() if DEVICE != "cpu" else "No GPU", f"with torch {torch.__version__}")
    parts = (cnn, env_on_device, sac, crossing)
    run_parts(__doc__, {part.__name__.replace("_", "-"): part for part in parts})
