"""However a run ends, it saves first and says so truly."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.helpers import is_gone, last_checkpoint, small_config, start_training, summary, wait_until
from tests.tiny_envs import Awkward
from toolkit.errors import WorkerFailed
from toolkit.parallel import group, isolation
from toolkit.recipes import a3c, ppo, threaded_ac
from toolkit.run import judging, saver
from toolkit.run.state import RunState

slow = pytest.mark.slow
AWKWARD = "ppo --env tests.tiny_envs:Awkward --envs 2 --steps 8 --epochs 1 --eval-episodes 1 --compile off"


def command(line, *more, **options):
    arguments = [sys.executable, "-m", "toolkit", *line.split(), *map(str, more)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=120, **options)


def awkward(out, does, at, **settings):
    return ppo.train(small_config(env=Awkward, env_kwargs={"does": does, "at": at}, out=out, **settings))


def test_a_closed_terminal_saves_as_sigterm_does(tmp_path):
    process, children = start_training(f"{AWKWARD} --frames 1e8", tmp_path)
    process.stderr.close()
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(60) == 129
    wait_until(lambda: all(map(is_gone, children)), 20)
    assert (summary(tmp_path)["status"], last_checkpoint(tmp_path)["frames"] > 0) == ("interrupted", True)


def test_under_nohup_sighup_is_still_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(Awkward, "act", lambda *_: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert awkward(tmp_path, "", "").status == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


def test_an_envs_own_signal_handler_does_not_cost_the_save(tmp_path, monkeypatch):
    def act(self, moment):
        if moment == "reset" and self.left == 20:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        elif moment == "step":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Awkward, "act", act)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        awkward(tmp_path, "", "")
    signal.signal(signal.SIGTERM, before)
    assert last_checkpoint(tmp_path)["frames"] == 64


def test_a_close_that_hangs_comes_after_the_save_and_has_a_limit(tmp_path, monkeypatch, capsys):
    saved, act = [], Awkward.act
    monkeypatch.setattr(isolation, "SECONDS_TO_CLOSE", 0.5)
    monkeypatch.setattr(
        Awkward,
        "act",
        lambda self, at: (at == "close" and saved.append(summary(tmp_path)["status"])) or act(self, at),
    )
    assert awkward(tmp_path, "hang", "close").status == "finished"
    assert (saved, "did not close" in capsys.readouterr().err) == (["finished"], True)


@pytest.mark.parametrize("at", ["init", "reset"])
def test_the_timeout_fires_before_the_first_step_too(tmp_path, at):
    with pytest.raises(WorkerFailed, match="has hung"):
        awkward(tmp_path / "run", "hang", at, env_timeout=0.5)
    assert not (tmp_path / "run").exists()


def test_an_env_that_catches_exceptions_and_uses_the_alarm_is_still_ended(tmp_path, monkeypatch):
    def act(self, moment):
        signal.signal(signal.SIGALRM, lambda *_: None)
        while moment == "step":
            try:
                time.sleep(1)
            except Exception:
                signal.alarm(0)

    monkeypatch.setattr(Awkward, "act", act)
    with pytest.raises(WorkerFailed, match="has hung"):
        awkward(tmp_path, "", "", env_timeout=0.5)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    assert last_checkpoint(tmp_path)["frames"] == 64


@slow
@pytest.mark.parametrize(("does", "status", "saved"), [("retry", 1, 32), ("hold the lock", -9, 16)])
def test_an_env_that_never_gives_way_is_ended_from_outside(tmp_path, does, status, saved):
    flags = (
        f"train {AWKWARD} --collector inline --env-timeout 2 --save-every {saved if status < 0 else 0} --out"
    )
    done = command(flags, tmp_path, "--env-kwargs", f"does={does}")
    assert (done.returncode, "has hung" in done.stderr) == (status, True)
    assert last_checkpoint(tmp_path)["frames"] == 32


@pytest.mark.parametrize("collector", ["inline", "async", "thread"])
def test_sys_exit_in_an_env_is_a_failure(tmp_path, collector):
    settings = {"env": Awkward, "env_kwargs": {"does": "exit"}, "out": tmp_path, "steps": 8, "envs": 4}
    recipe, config = (threaded_ac, threaded_ac.Config) if collector == "thread" else (ppo, small_config)
    with pytest.raises(WorkerFailed, match=r"(?i)exit"):
        recipe.train(config(collector=collector, **settings))
    assert (summary(tmp_path)["status"], last_checkpoint(tmp_path)["frames"] > 0) == ("failed", True)


def test_a_file_that_cannot_be_written_gets_one_line(cli, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, before[1]))
    try:
        status, _, errors = cli(f"train {AWKWARD} --collector inline --frames 32 --out run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (status, errors.splitlines()[1:]) == (
        1,
        [f"error: Cannot write {tmp_path}/run/best.pt: File too large."],
    )
    assert (summary(tmp_path / "run")["status"], summary(tmp_path / "run")["frames"]) == ("failed", 0)


@slow
def test_the_other_ranks_wait_for_rank_0_however_long_it_evaluates(tmp_path, monkeypatch):
    play, waits = judging.play_episodes, [37]  # rank 0 itself waits 30 s more than the timeout
    monkeypatch.setattr(
        judging, "play_episodes", lambda *given: time.sleep(waits.pop() if waits else 0) or play(*given)
    )
    assert ppo.train(small_config(ranks=2, env_timeout=5, eval_every=64, out=tmp_path)).frames == 128


def test_when_the_card_fails_the_last_good_state_is_saved_without_it(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def act(self, moment):
        if moment == "step":
            monkeypatch.setattr(RunState, "capture", fail)
            monkeypatch.setattr(saver, "describe_machine", fail)
            fail()

    monkeypatch.setattr(Awkward, "act", act)
    monkeypatch.setattr(saver, "_SECONDS_BETWEEN_COPIES", 0)
    with pytest.raises(RuntimeError, match="CUDA error"):
        awkward(tmp_path, "", "")
    assert (summary(tmp_path)["status"], last_checkpoint(tmp_path)["frames"]) == ("failed", 64)


@pytest.mark.parametrize(
    "collector",
    [
        "inline",
        "sync",
        "async",
        "server",
        "torchrl",
        "thread",
        "a3c",
        pytest.param("ray", marks=[slow, pytest.mark.ray]),
    ],
)
def test_each_env_is_closed_once(tmp_path, collector):
    log = tmp_path / "log"
    settings = {
        "env": Awkward,
        "env_kwargs": {"log": str(log)},
        "envs": 4,
        "frames": 64,
        "out": tmp_path / "a",
    }
    if collector in ("thread", "a3c"):
        recipe = a3c if collector == "a3c" else threaded_ac
        recipe.train(recipe.Config(**settings))
    else:
        ppo.train(small_config(collector=collector, **settings))
    lines = Counter(log.read_text().splitlines())
    opened, closed = (
        {k.split()[1]: n for k, n in lines.items() if k.startswith(e)} for e in ("open", "close")
    )
    assert opened == closed
    assert sum(opened.values()) >= 1 + 4 + 2


def test_what_a_collector_threads_env_prints_is_no_result(tmp_path, capsys):
    threaded_ac.train(threaded_ac.Config(env=Awkward, env_kwargs={"does": "print"}, frames=600, out=tmp_path))
    output, errors = capsys.readouterr()
    assert (output, "from Python" in errors) == ("", True)


@slow
def test_standard_output_holds_the_result_alone(tmp_path):
    trained = command(f"train {AWKWARD} --frames 64 --env-kwargs does=print at=reset --out", tmp_path)
    assert [line.split()[0] for line in trained.stdout.splitlines()] == [
        "Finished",
        "Score:",
        "Figures:",
        "Run:",
    ]
    scored = command("eval", tmp_path, "--json", "--trust-code")
    assert json.loads(scored.stdout)["return_mean"] == 3
    assert "from C" in scored.stderr


@slow
def test_the_fork_server_asks_the_driver_nothing():
    """On a MIG slice that would keep its children from starting CUDA."""
    code = """
import torch, torch._dynamo
asked = []
torch.cuda._is_compiled, torch.cuda._device_count_nvml = lambda: True, lambda: -1
torch._C._cuda_getDeviceCount = lambda: asked.append(1) or 1
import {}
print(len(asked), torch.cuda.device_count())
"""
    ours, plain = (
        subprocess.check_output([sys.executable, "-c", code.format(name)], text=True).split()
        for name in ("toolkit.parallel.preload", "torchrl.envs")
    )
    assert (ours, plain[0] != "0") == (["0", "1"], True)


def test_gloo_is_given_the_interface_that_reaches_the_first_node():
    assert group.interface_to("127.0.0.1") in ("lo", "lo0")
