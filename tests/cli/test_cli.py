import json
import re
import runpy
import subprocess
import sys

import pytest
import torch

from tests.helpers import contents, rows, summary

SMALL = "--collector inline --envs 2 --steps 8 --epochs 1 --frames 32 --eval-episodes 1"
TRAIN = f"train ppo {SMALL}"


@pytest.mark.parametrize(
    ("command", "shown"),
    [("--help", "toolkit resume RUN"), ("list", "--preset cartpole-throughput  CartPole-v1")],
)
def test_help_and_list_do_not_import_torch(command, shown):
    code = f"import sys, toolkit.cli; toolkit.cli.main([{command!r}]); assert 'torch' not in sys.modules"
    assert (
        shown
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("command", ["train", "train ppo", "resume", "eval", "copy"])
def test_each_command_has_help(cli, command):
    status, output, _ = cli(f"{command} --help")
    assert (status, f"toolkit {command}" in output) == (0, True)


def test_train_resume_and_eval(cli, tmp_path):
    status, output, errors = cli(TRAIN)
    [run] = (tmp_path / "runs").iterdir()
    assert status == 0
    assert re.fullmatch(
        f"Finished at 32 frames .*\nScore: .* over 1 episodes\nRun: runs/{run.name}\n", output
    )
    assert "preset cartpole" in errors
    moved = run.rename(tmp_path / "é moved")
    assert cli("resume", moved, "--frames", 64, "--collector", "sync")[0] == 0
    assert [row["frames"] for row in rows(moved)] == [16, 32, 48, 64]
    before = contents(moved)
    scores = json.loads(cli("eval", moved, "--episodes", 3, "--json", "--checkpoint", "best", "--sample")[1])
    assert list(scores) == ["episodes", "return_mean", "return_std", "length_mean", "returns"]
    assert len(scores["returns"]) == 3
    assert contents(moved) == before


def test_an_earlier_checkpoint_resumes_only_into_a_new_folder(cli, tmp_path):
    cli(f"{TRAIN} --out a --save-every 16")
    before = contents(tmp_path / "a")
    assert cli("resume a/checkpoints/000000000016.pt")[0] == 2
    assert cli("resume a/checkpoints/000000000016.pt --out b")[0] == 0
    assert [row["frames"] for row in rows(tmp_path / "b")] == [32]
    assert contents(tmp_path / "a") == before


def test_code_that_a_run_names_is_imported_only_on_request(cli, tmp_path):
    cli(f"{TRAIN} --out a --env tests.tiny_envs:Counter")
    for command in ("eval a", "resume a", "train ppo --resume --out a"):
        status, _, errors = cli(command)
        assert (status, "--trust-code" in errors) == (2, True)
        assert cli(f"{command} --trust-code")[0] == 0
        assert cli(f"{command} --env tests.tiny_envs:Counter")[0] == 0


def test_a_copied_recipe_runs_and_is_not_resumed_by_the_original(cli, tmp_path, monkeypatch):
    assert cli("copy ppo")[:2] == (0, "my_ppo.py\n")
    assert cli("copy ppo")[0] == 2
    monkeypatch.setattr(sys, "argv", f"my_ppo.py {SMALL} --out a --collector async".split())
    runpy.run_path("my_ppo.py", run_name="__main__")
    assert summary(tmp_path / "a")["status"] == "finished"
    assert rows(tmp_path / "a")[0]["lr"] == 1e-3  # the original's preset
    assert "my_ppo.py', is code that would be imported" in cli("resume a")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian ppo", "Did you mean train"),
        ("train pop", "There are: "),
        ("train ppo --env CartPol-v1", "Did you mean CartPole-v1"),
        ("train ppo --frame 10", "Did you mean --frames"),
        ("train ppo --lr -1", "--lr must be at least 0"),
        ("train ppo --config bad.toml", "In bad.toml: There is no setting 'gama'. Did you mean gamma"),
        ("train ppo --config missing.toml", "Cannot read missing.toml"),
        ("train ppo --out bad.toml", "is a file"),
        ("train ppo --steps 1e12", "GiB"),
        (f"train ppo --device cuda:{torch.cuda.device_count()}", "needs a GPU"),
        ("eval nowhere", "no run folder"),
        ("eval .", "holds no last checkpoint"),
        ("eval bad.toml", "not a checkpoint"),
        ("resume", "RUN comes first"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(cli, tmp_path, line, message):
    (tmp_path / "bad.toml").write_text("gama = 0.9")
    status, output, errors = cli(line)
    assert (status, output, len(errors.splitlines())) == (2, "", 1)
    assert message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["bad.toml"]


def test_a_failed_run_exits_with_1_and_its_traceback(cli):
    status, _, errors = cli(f"{TRAIN} --env tests.tiny_envs:Faulty --env-kwargs fault=raise after=10")
    assert status == 1
    assert "the simulator broke" in errors
    assert "Saved at 16 frames" in errors
