import os
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, small_config, summary
from toolkit.collect.choice import make_children
from toolkit.graphs import allow_threads
from toolkit.parallel import Ranks, processes
from toolkit.recipes import ppo, sac
from toolkit.run.threads import Threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and /dev/shm are Linux's")


@pytest.mark.parametrize(("quota", "workers"), [("250000 100000", 3), ("max 100000", 8), (None, 8)])
def test_workers_follow_the_containers_cpu_quota(tmp_path, monkeypatch, quota, workers):
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(processes, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert make_children(small_config(envs=16), Ranks()).count == workers


def test_a_small_dev_shm_is_refused_before_anything_is_written(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 2**20))
    status, _, errors = cli("train ppo --env toolkit/Catch-v0 --envs 8 --steps 128 --out run")
    assert status == 2
    assert "need 6 MiB of /dev/shm, which has 2 MiB free" in errors
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_whose_tensors_name_a_gpu_opens_and_resumes_on_the_cpu(cli, tmp_path, monkeypatch):
    ppo.train(small_config(out=tmp_path / "run"))
    expected = toolkit.evaluate(tmp_path / "run", episodes=2)
    checkpoint, file = last_checkpoint(tmp_path / "run"), max((tmp_path / "run/checkpoints").iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(checkpoint | {"config": checkpoint["config"] | {"device": "cuda"}}, file)
    assert b"cuda:0" in file.read_bytes()
    assert toolkit.evaluate(tmp_path / "run", episodes=2) == expected
    assert cli("resume run --device cpu --frames 160")[0] == 0
    assert summary(tmp_path / "run")["frames"] == 160


def test_the_learner_gets_its_threads_and_its_core_and_gives_them_back(tmp_path):
    seen, cores = set(), os.sched_getaffinity(0)

    def watch(space):
        layer, main = torch.nn.Linear(4, 2), os.getpid()

        def note(*_):
            if os.getpid() == main and torch.is_grad_enabled():
                seen.add((torch.get_num_threads(), len(os.sched_getaffinity(0))))

        layer.register_forward_hook(note)
        return layer

    ppo.train(small_config(encoder=watch, threads=3, pin_cpus=True, collector="sync", out=tmp_path))
    assert seen == {(3, 1)}
    assert (torch.get_num_threads(), os.sched_getaffinity(0)) == (1, cores)


def threads_of(config, ranks=1):
    """Torch's, and the most that the kernels may use after a short and a long wait for a batch."""
    peers = mock.Mock(size=ranks, gather=lambda value: [value])
    own, found = Threads(config, peers, torch.device("cpu")), []
    with own.in_use():
        for waited in (0.01, 1):
            own.share_cores(waited, learned=1)
            found.append(allow_threads(1))
        return torch.get_num_threads(), *found


def test_threads_default_to_the_cores_that_are_free(monkeypatch):
    monkeypatch.setattr("toolkit.run.threads.usable_cpus", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads_of(small_config()) == (1, 8, 8)
    assert threads_of(small_config(), ranks=2) == (1, 4, 4)
    assert threads_of(small_config(collector="async", workers=3)) == (1, 8, 5)
    assert threads_of(small_config(collector="sync", workers=3)) == (1, 8, 8)
    assert threads_of(small_config(collector="async", workers=3, threads=2)) == (2, 2, 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert threads_of(small_config()) == (1, 3, 3)


def test_the_kernels_threads_change_no_weight(tmp_path, monkeypatch):
    def weights(cores):
        monkeypatch.setattr("toolkit.run.threads.usable_cpus", lambda: cores)
        config = sac.Config(
            frames=260, compile="on", minibatch=128, eval_episodes=1, out=tmp_path / str(cores)
        )
        return last_checkpoint(sac.train(config).path)["model_state_dict"]

    torch.testing.assert_close(weights(3), weights(1), atol=0, rtol=0)
