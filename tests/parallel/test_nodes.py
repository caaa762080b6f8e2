"""Two torchrun agents on loopback stand for two nodes."""

import importlib
import socket
import subprocess
import sys

import psutil
import pytest

from tests.helpers import is_gone, last_checkpoint, rows, summary, wait_until

RECIPES = {
    "ppo": "--collector inline --envs 2 --steps 16 --epochs 1",
    "a2c": "--envs 2 --steps 16",
    "reinforce": "--envs 2 --stop-at 1e9",
}


def start_nodes(recipe, out, frames):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank"
    flags = f"--env CartPole-v1 --preset none --device cpu --compile off --eval-episodes 1 {RECIPES[recipe]}"
    flags += f" --log-every 0 --save-every 100 --env-timeout 60 --frames {frames} --resume --out"
    script = importlib.import_module(f"toolkit.recipes.{recipe}").__file__
    # Only the first node has the run folder.
    return [
        psutil.Popen(
            [sys.executable, *launch.split(), str(node), script, *flags.split(), folder],
            stderr=subprocess.DEVNULL,
        )
        for node, folder in enumerate([out, out.with_name("absent")])
    ]


def kill_tree(agent):
    for process in [] if is_gone(agent) else [*agent.children(recursive=True), agent]:
        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_job_that_loses_a_node_restarts_from_its_checkpoint(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    out = tmp_path / "run"
    agents = start_nodes(recipe, out, 10**9)
    try:
        wait_until(lambda: any(out.glob("checkpoints/*.pt")))
        kill_tree(agents[1])
        assert agents[0].wait(150) != 0
        assert summary(out)["status"] == "failed"
        saved, before = last_checkpoint(out), rows(out)
        agents = start_nodes(recipe, out, saved["frames"] + 200)
        assert [agent.wait(150) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            kill_tree(agent)
    after = rows(out)
    assert summary(out)["status"] == "finished"
    assert after[: saved["epochs"]] == before[: saved["epochs"]]
    assert [row["epochs"] for row in after] == list(range(1, len(after) + 1))
    assert after[0]["episodes"] == 4 if recipe == "reinforce" else after[0]["frames"] == 64
    assert not out.with_name("absent").exists()
