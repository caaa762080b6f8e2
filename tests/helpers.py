import copy
import json
import subprocess
import sys
import time

import numpy as np
import psutil
import torch

from toolkit.collect import make_collector
from toolkit.envs import EnvSource
from toolkit.models import ActorCritic
from toolkit.recipes import ppo

SMALL = {
    "envs": 4,
    "steps": 8,
    "frames": 128,
    "minibatch": 16,
    "epochs": 2,
    "hidden": (8,),
    "eval_episodes": 2,
}


def small_config(**settings):
    # A critic of 0 would hide wrong values, and a falling rate would make each budget another run.
    plain = {"preset": "none", "critic_gain": 1.0, "lr_schedule": "constant"}
    return ppo.Config(**SMALL | plain | {"collector": "inline", "device": "cpu"} | settings)


def make_model(config):
    torch.manual_seed(config.seed)
    source = EnvSource.from_settings(vars(config))
    return source, ActorCritic.from_config(source.spaces, config)


def collect(config, batches=1, between=lambda model: None):
    source, model = make_model(config)
    collector = make_collector(source, model, config)
    try:
        collector.start(0)
        results = []
        for _ in range(batches):
            results.append(collector.collect())
            between(model)
            collector.update_weights()
    finally:
        collector.close()
    return model, results


def random_decisions(settings, file):
    """A log, of that env's spaces."""
    spaces = EnvSource.from_settings({"env_kwargs": {}} | settings).spaces
    parts = [("observations", leaf.path, leaf.space) for leaf in spaces.leaves]
    arrays = {}
    for name, path, space in parts + [("actions", *part) for part in spaces.action_parts]:
        (space := copy.deepcopy(space)).seed(0)
        arrays["/".join(map(str, (name, *path)))] = [space.sample() for _ in range(40)]
    np.savez(file, **arrays, rewards=np.arange(40) % 3 - 1.5, terminated=np.arange(40) % 7 == 6)
    return file


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def last_checkpoint(folder):
    return torch.load(max((folder / "checkpoints").glob("*.pt")), weights_only=True)


def without_statistics(weights):
    return {name: tensor for name, tensor in weights.items() if "moments" not in name}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def start_training(arguments, out):
    """Starts `toolkit train` in its own process group. Returns it and its children, once it has logged."""
    command = [sys.executable, "-m", "toolkit", "train", *arguments.split(), "--out", str(out)]
    process = psutil.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
    log = out / "metrics.jsonl"
    try:
        wait_until(lambda: process.poll() is not None or (log.exists() and log.read_text().count("\n") > 2))
        assert process.poll() is None, process.stderr.read()
    except BaseException:
        process.terminate()
        raise
    return process, process.children(recursive=True)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
