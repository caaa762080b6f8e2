import contextlib
import os
import time

import psutil
import pytest
import torch

from tests.helpers import collect, is_gone, make_model, small_config
from tests.tiny_envs import Counter, Faulty
from toolkit.collect import episode_collector
from toolkit.collect.transports.worker_processes import _Supervised
from toolkit.errors import WorkerFailed


def drift(model):
    with torch.no_grad():
        model.network.actor[-1].bias[0] += 0.5


def test_sync_workers_give_the_batches_that_inline_gives():
    _, inline = collect(small_config(envs=5, steps=20), 3, drift)
    _, sync = collect(small_config(envs=5, steps=20, collector="sync", workers=2), 3, drift)
    for ours, theirs in zip(sync, inline, strict=True):
        torch.testing.assert_close(ours.batch.flatten_keys().to_dict(), theirs.batch.flatten_keys().to_dict())
        assert ours.metrics == theirs.metrics == {"policy_lag": 0}


def test_async_workers_act_on_one_whole_version_with_its_normaliser():
    versions = []

    def change_everything(model):
        versions.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        for tensor in model.state_dict().values():
            tensor += torch.rand_like(tensor) / 2

    model, batches = collect(
        small_config(env="Pendulum-v1", collector="async", workers=2), 6, change_everything
    )
    assert [collected.metrics["policy_lag"] for collected in batches] == [0, 1, 1, 1, 1, 1]
    for batch in (collected.batch for collected in batches):
        [version] = batch["policy_version"].unique()
        model.load_state_dict(versions[version])
        torch.testing.assert_close(
            model.actor.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"]
        )


def test_a_slow_learner_loses_no_batch():
    waits = iter([0, 2.5, 0, 0])  # TorchRL's own collector drops a batch after one second
    config = small_config(
        env=Counter, env_kwargs={"length": 999}, collector="async", workers=3, env_timeout=2
    )
    _, batches = collect(config, 4, lambda model: time.sleep(next(waits)))
    seen = torch.cat([collected.batch["observation"] for collected in batches], 1).squeeze(-1)
    assert seen.tolist() == [list(range(32))] * 4


class Inspector(Counter):
    def step(self, action):
        *step, _ = super().step(action)
        return *step, {
            "threads": torch.get_num_threads(),
            "pid": os.getpid(),
            "cores": len(os.sched_getaffinity(0)),
        }


def test_workers_have_one_thread_each_and_end_with_the_collector():
    _, [collected] = collect(small_config(env=lambda: Inspector(), collector="async", workers=2))
    assert {episode["threads"] for episode in collected.episodes} == {1}
    pids = {int(episode["pid"]) for episode in collected.episodes}
    assert len(pids - {os.getpid()}) == 2
    assert all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in pids)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)Worker \d failed.*tiny_envs.py.*the simulator broke.*Raised by env \d"),
        ("exit", r"Worker \d died with exit code 3"),
        ("hang", r"Worker \d has hung"),
    ],
)
@pytest.mark.parametrize("collector", ["async", "server"])
def test_a_failing_worker_is_named(fault, message, collector):
    timeout = 2 if fault == "hang" else 300
    config = small_config(
        env=Faulty, env_kwargs={"fault": fault}, collector=collector, workers=2, env_timeout=timeout
    )
    with pytest.raises(WorkerFailed, match=message):
        collect(config, 20)


@pytest.mark.parametrize("collector", ["async", "server"])
def test_pin_cpus_gives_each_process_one_core_and_is_undone(collector):
    before, during = os.sched_getaffinity(0), []
    config = small_config(env=lambda: Inspector(), collector=collector, workers=2, pin_cpus=True)
    _, [collected] = collect(config, 1, lambda _: during.append(len(os.sched_getaffinity(0))))
    assert {episode["cores"] for episode in collected.episodes} == set(during) == {1}
    assert os.sched_getaffinity(0) == before


def test_whole_episodes_from_workers_are_those_played_inline():
    found = []
    for name in ("inline", "sync"):
        config = small_config(collector=name, workers=2, envs=3)
        with contextlib.closing(episode_collector(*make_model(config), config)) as collector:
            collector.start(0)
            found.append(collector.collect())
    inline, joined = (own.batch[own.batch["collector", "mask"]].flatten_keys().to_dict() for own in found)
    assert not found[1].batch["collector", "mask"].all()
    assert not found[1].batch["next", "reward"][~found[1].batch["collector", "mask"]].any()
    torch.testing.assert_close(joined, inline)


def test_a_death_that_torchrl_sees_first_is_named_though_another_worker_is_slow_to_close(monkeypatch):
    class SlowToClose(Counter):
        def close(self):
            time.sleep(0.5)

    def take_then_kill(collector, timeout, take=_Supervised._get_from_queue):
        part = take(collector, timeout)
        collector.procs[0].kill()
        collector.procs[0].join()
        return part

    monkeypatch.setattr(_Supervised, "_get_from_queue", take_then_kill)
    with pytest.raises(WorkerFailed, match="Worker 0 died"):
        collect(small_config(env=SlowToClose, envs=2, collector="sync", workers=2))
