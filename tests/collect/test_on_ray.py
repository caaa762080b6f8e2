"""Each test runs a real Ray, in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import rows, start_training, summary

pytestmark = [pytest.mark.slow, pytest.mark.ray]
LEARN_AND_LOSE_A_WORKER = """
import os, psutil, ray
from tests.helpers import is_gone, wait_until
from toolkit.recipes import ppo

seen = {}

def kill_a_worker(run):
    if run.epochs == 40:
        seen["children"] = psutil.Process().children(recursive=True)
        seen["open"] = {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"}
        # It answers once it has played what it was asked for, so the run is the same each time.
        actor = run._collecting.collector._transport._actors[0]
        psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))).kill()

ppo.train(ppo.Config(collector="ray", workers=2, out=out), kill_a_worker)
assert seen["open"] <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, seen["open"]
wait_until(lambda: all(is_gone(c) for c in seen["children"] if not is_gone(c) and "ray" in c.name()))
"""
SAME_BATCHES_THEN_A_FAILURE = """
import pytest, ray, torch
from tests.collect.test_workers import drift
from tests.helpers import collect, small_config
from tests.tiny_envs import Faulty
from toolkit.errors import WorkerFailed

ray.init("local", include_dashboard=False, num_cpus=2)
both = (collect(small_config(collector=name, workers=2, envs=3), 4, drift)[1] for name in ("ray", "async"))
for ours, theirs in zip(*both):
    torch.testing.assert_close(ours.batch.flatten_keys().to_dict(), theirs.batch.flatten_keys().to_dict())
    assert (ours.metrics, ours.episodes) == (theirs.metrics, theirs.episodes)
with pytest.raises(WorkerFailed, match="(?s)Ray worker 0 failed.*the simulator broke"):
    collect(small_config(collector="ray", workers=1, env=lambda: Faulty("raise", 3)))
"""


def run_script(code, out, **variables):
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": root}
    script = f"import pathlib, sys; out = pathlib.Path(sys.argv[1])\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", script, out],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_it_learns_cartpole_and_survives_a_lost_worker(tmp_path):
    assert run_script(LEARN_AND_LOSE_A_WORKER, tmp_path).count("was lost") == 1
    assert sum("worker_restarted" in row for row in rows(tmp_path)) == 1
    assert summary(tmp_path)["evaluation"]["return_mean"] >= 475


def test_it_joins_a_running_ray_and_gives_the_batches_of_async_workers(tmp_path):
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    assert "was lost" not in run_script(SAME_BATCHES_THEN_A_FAILURE, tmp_path, **quiet)


def test_sigterm_saves_though_ray_has_a_handler_of_its_own(tmp_path):
    process, _ = start_training("ppo --collector ray --workers 1 --frames 1e8 --compile off", tmp_path)
    process.terminate()
    process.communicate(timeout=120)
    assert (process.returncode, summary(tmp_path)["status"]) == (143, "interrupted")
