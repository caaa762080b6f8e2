import json
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests.helpers import rows, small_config
from toolkit.recipes import ppo
from toolkit.run import loggers
from toolkit.store.folder import RunFolder


def train_crash_and_resume(out, logger):
    """The last checkpoint is lost, so the resumed run writes a row again."""
    ppo.train(small_config(out=out, logger=logger, frames=96, save_every=32))
    max((out / "checkpoints").iterdir()).unlink()
    ppo.train(small_config(out=out, frames=160, resume=True))
    return [(row["frames"], pytest.approx(row["loss"])) for row in rows(out)]


def test_tensorboard_has_one_curve(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = train_crash_and_resume(tmp_path, "tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == expected
    assert len(expected) == 5


@pytest.mark.slow
def test_mlflow_has_one_run_with_one_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow

    expected = train_crash_and_resume(tmp_path / "run", "mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    [run] = client.search_runs(client.get_experiment_by_name("actor-critic-toolkit").experiment_id)
    assert (run.info.status, run.data.params["envs"]) == ("FINISHED", "4")
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((point.step, point.value) for point in history) == expected


@pytest.mark.slow
def test_wandb_offline_keeps_its_id_and_the_whole_curve(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "home"))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        expected = train_crash_and_resume(tmp_path / "run", "wandb")
    finally:
        wandb.teardown()
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'run/wandb-id').read_text()}.wandb"}
    content, at, points = files[-1].read_bytes(), 7, []
    while at < len(content):  # after the header: a checksum, a length and a type before each record
        length = int.from_bytes(content[at + 4 : at + 6], "little")
        history = Record.FromString(content[at + 7 : at + 7 + length]).history
        values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
        points += [(values["_step"], values["loss"])] if values else []
        at += 7 + length
    assert points == expected


def test_a_logger_that_breaks_does_not_end_the_run(tmp_path, monkeypatch, capsys):
    def write(row, frames):
        raise ConnectionError("the server has gone")

    monkeypatch.setattr(loggers, "_tensorboard", lambda *_: loggers._Opened(write, lambda _: None, 0))
    assert ppo.train(small_config(out=tmp_path, logger="tensorboard")).frames == 128
    assert capsys.readouterr().err.count("the server has gone") == 1


@pytest.mark.slow
def test_a_dead_mlflow_server_costs_seconds(tmp_path, monkeypatch, capsys):
    """Each request would otherwise be retried for four minutes, which is past this limit."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unused.getsockname()[1]}")
        flags = ["train", "ppo", "--collector", "inline", "--frames", "256", "--logger", "mlflow", "--out"]
        done = subprocess.run(
            [sys.executable, "-m", "toolkit", *flags, tmp_path], capture_output=True, timeout=200
        )
    assert (done.returncode, b"mlflow did not start" in done.stderr) == (0, True)


def test_wandb_is_given_a_time_to_finish_in(tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(
        "torchrl.record.loggers.WandbLogger", lambda *_, **options: given.update(options) or Mock()
    )
    loggers._wandb(RunFolder(tmp_path), {})
    assert given["settings"] == {"finish_timeout": 20}
