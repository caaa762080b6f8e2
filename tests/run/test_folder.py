"""A run folder holds the user's work: we replace only what we wrote."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.helpers import contents, last_checkpoint, rows, small_config, summary
from tests.tiny_envs import Awkward, Counter
from toolkit import InputError
from toolkit.recipes import ppo
from toolkit.run import judging, writer

TRAIN = "train ppo --collector inline --envs 2 --steps 8 --epochs 1 --frames 64 --eval-episodes 1"


def after_batch(monkeypatch, frames, action):
    original = writer.Writer.after_batch

    def patched(self, before, is_last):
        original(self, before, is_last)
        if before == frames:
            action()

    monkeypatch.setattr(writer.Writer, "after_batch", patched)


@pytest.mark.parametrize("status", ["finished", "running"])
def test_a_run_whose_checkpoints_were_deleted_is_refused_and_keeps_its_metrics(
    cli, tmp_path, monkeypatch, status
):
    if status == "running":  # as a kill leaves it
        after_batch(monkeypatch, 32, lambda: shutil.copytree("a", "run"))
    cli(f"{TRAIN} --save-every 16 --out {'a' if status == 'running' else 'run'}")
    shutil.rmtree("run/checkpoints")
    (tmp_path / "run/.toolkit-lock").unlink(missing_ok=True)
    before = contents(tmp_path / "run")
    code, _, errors = cli(f"{TRAIN} --resume --out run")
    assert (code, "checkpoints are gone" in errors, contents(tmp_path / "run")) == (2, True, before)


def test_a_run_that_was_killed_before_its_first_save_starts_again(cli, tmp_path, monkeypatch):
    after_batch(monkeypatch, 16, lambda: shutil.copytree("a", "run", dirs_exist_ok=True))
    cli(f"{TRAIN} --out a")
    monkeypatch.undo()
    assert cli(f"{TRAIN} --resume --out", tmp_path / "run")[0] == 0
    assert [row["frames"] for row in rows(tmp_path / "run")] == [16, 32, 48, 64]


@pytest.mark.parametrize("name", ["config.toml", "best.pt", "summary.json", "metrics.jsonl", "curves.png"])
@pytest.mark.parametrize("resume", ["", "--resume"])
def test_a_users_own_file_is_never_replaced(cli, tmp_path, name, resume):
    (tmp_path / name).write_text("mine = 1")
    status, _, errors = cli(f"{TRAIN} {resume} --out .")
    assert (status, name in errors, contents(tmp_path)) == (2, True, {tmp_path / name: b"mine = 1"})


def test_only_our_own_names_count_or_are_removed(cli, tmp_path):
    cli(f"{TRAIN} --out run --logger tensorboard")
    own = ["checkpoints/640-good.pt", "checkpoints/000000000016 copy.pt", ".notes.partial"]
    own += ["tensorboard/events.out.tfevents.mine"]
    for name in own:
        (tmp_path / "run" / name).write_text("mine")
    status, _, errors = cli("resume run --frames 160 --save-every 16")
    assert (status, "damaged" in errors, "Resuming at 64" in errors) == (0, False, True)
    assert [(tmp_path / "run" / name).read_text() for name in own] == ["mine"] * 4


def test_a_folder_that_is_renamed_goes_on_and_saves(tmp_path, monkeypatch):
    after_batch(monkeypatch, 32, lambda: (tmp_path / "a").rename(tmp_path / "b"))
    result = ppo.train(small_config(out=tmp_path / "a"))
    assert result.path == tmp_path / "b" == next(tmp_path.iterdir())
    assert last_checkpoint(result.path)["frames"] == rows(result.path)[-1]["frames"] == 128


@pytest.mark.parametrize("collector", ["inline", "async"])
def test_paths_mean_what_they_meant_at_the_start(cli, tmp_path, collector):
    (tmp_path / "simulator").mkdir()
    env = "--env tests.tiny_envs:Awkward --env-kwargs does=chdir at=init"
    assert cli(f"{TRAIN} {env} --collector {collector} --eval-every 16 --out run")[1].endswith("Run: run\n")
    assert cli("video run --trust-code --to a.gif")[0] == cli("eval run --trust-code")[0] == 0
    assert sorted(os.listdir()) == ["a.gif", "run", "simulator"]
    assert (summary(tmp_path / "run")["status"], os.listdir("simulator")) == ("finished", [])


def test_a_tilde_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("c.toml").write_text('out = "~/runs/x"')
    for command in (
        f"{TRAIN} --config c.toml",
        "resume ~/runs/x --frames 80",
        "export ~/runs/x --to=~/a.pt2",
    ):
        assert cli(command)[0] == 0
    assert sorted(os.listdir()) == ["c.toml", "home"]
    assert summary(tmp_path / "home/runs/x")["frames"] == 80


def test_a_finished_run_is_left_alone(cli, tmp_path, monkeypatch):
    _, first, _ = cli(f"{TRAIN} --resume --out run")
    before = contents(tmp_path)
    assert cli(f"{TRAIN} --resume --out run")[1].splitlines()[1] == first.splitlines()[1]
    monkeypatch.setattr(judging, "play_episodes", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("resume run --eval-episodes 5")[0] == 143
    assert contents(tmp_path) == before


class OneLicence(Counter):
    def reset(self, *, seed=None, options=None):
        assert seed == 0, "only the trial gets a licence"
        return super().reset(seed=seed)


def test_a_start_that_fails_leaves_nothing_behind(cli, tmp_path):
    cli(f"{TRAIN} --out run")
    before = sorted(tmp_path.rglob("*"))
    assert cli("resume run --out deep/new --env CartPol-v1")[0] == 2
    assert cli(f"{TRAIN} --out deep/new --env tests.run.test_folder:OneLicence")[0] == 1
    assert sorted(tmp_path.rglob("*")) == before
    assert cli("resume run --out deep/new --frames 80")[0] == 0


def test_an_edit_to_a_runs_config_is_used_or_named(cli, tmp_path):
    cli(f"{TRAIN} --out run")
    file = tmp_path / "run/config.toml"
    edited = "# longer\n" + file.read_text().replace("frames = 64", "frames = 96")
    file.write_text(edited)
    assert cli("resume run")[0] == 0
    assert (summary(tmp_path / "run")["frames"], file.read_text()) == (96, edited)
    file.write_text(edited.replace("gamma = 0.98", "gamma = 0.5"))
    assert "--gamma 0.98, which cannot change to 0.5" in cli("resume run")[2]


def test_an_env_that_opens_only_once_is_never_open_twice(tmp_path):
    settings = {"env": Awkward, "envs": 1, "frames": 48, "steps": 7}
    for name, more in {
        "inline": {"eval_every": 14},
        "async": {"collector": "async", "eval_every": 14},
        "plain": {},
    }.items():
        log = tmp_path / f"{name}.log"
        ppo.train(small_config(env_kwargs={"log": str(log)}, out=tmp_path / name, **settings, **more))
        events = [line.split()[0] for line in log.read_text().splitlines()]
        assert events == ["open", "close"] * (len(events) // 2)
    paused, plain = (last_checkpoint(tmp_path / name)["model_state_dict"] for name in ("inline", "plain"))
    assert all(paused[name].equal(plain[name]) for name in plain)


def test_with_one_env_evaluation_lets_long_episodes_end(tmp_path):
    settings = {"envs": 1, "steps": 16, "eval_every": 32, "frames": 256, "collector": "async"}
    ppo.train(small_config(env=lambda: Counter(100), out=tmp_path, **settings))
    assert [row["frames"] for row in rows(tmp_path) if "eval_return" in row] == [112, 224, 256]
    assert rows(tmp_path)[-1]["episodes"] == 2


def test_two_runs_do_not_share_a_renamed_folder(tmp_path, monkeypatch):
    def start_another():
        monkeypatch.undo()
        with pytest.raises(InputError, match="still going"):
            ppo.train(small_config(out=(tmp_path / "a").rename(tmp_path / "b"), resume=True))

    after_batch(monkeypatch, 32, start_another)
    assert ppo.train(small_config(out=tmp_path / "a")).frames == 128
