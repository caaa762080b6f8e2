import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, small_config, summary
from toolkit.collect.choice import make_children
from toolkit.parallel import Ranks, processes
from toolkit.recipes import ppo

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
