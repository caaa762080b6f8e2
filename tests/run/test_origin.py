"""A run records its code, and is not opened with code that acts otherwise."""

import json
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch import nn

import toolkit
from tests.helpers import contents, last_checkpoint, small_config, summary
from toolkit import InputError
from toolkit.config import user_code
from toolkit.config.versions import version_of
from toolkit.recipes import ppo

RECIPE = '''
from dataclasses import dataclass
from tensordict.nn import TensorDictModule
from torch import nn
from toolkit.collect import make_collector
from toolkit.config import AgentConfig, setting
from toolkit.run import Run

BEND = nn.ReLU

@dataclass(frozen=True, kw_only=True)
class Config(AgentConfig):
    recipe = "mine"
    note: str = setting("", "A label.", role="incidental")

def make_policy(spaces):
    """A small one."""
    layers = nn.Sequential(nn.Linear(3, 8), BEND(), nn.Linear(8, 1))  # so that it is quick
    return TensorDictModule(layers, ["observation"], ["action"])

def train(config):
    with Run(config) as run:
        agent = run.make_agent(make_policy)
        run.track(model=agent)
        for batch in run.batches(make_collector(run.env, agent, config)):
            run.log(answer=1)
    return run.result
'''
ENV = 'import gymnasium\n\ndef make():\n    return gymnasium.make("Pendulum-v1", g=9.0)\n'
TRAIN = "train mine.py --env world.py:make --collector inline --envs 1 --steps 8 --frames 8 --eval-episodes 1"
TRAIN += " --max-episode-steps 4"
SEEN = [1, 0, 2]


@pytest.fixture(autouse=True)
def project(cli, tmp_path):
    (tmp_path / "mine.py").write_text(RECIPE)
    (tmp_path / "world.py").write_text(ENV)


def edit(file, old, new):
    """As a new process would see it."""
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    user_code._load_file.cache_clear()
    shutil.rmtree("__pycache__", ignore_errors=True)


def git(*words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("so that it is quick", "small", False),
        ("A small one.", "Tiny.", False),
        ("answer=1", "answer=2", False),
        ("from torch import nn", "from torch import nn, optim\nlayers = 3", False),
        ("nn.ReLU", "nn.Tanh", True),
        ("from torch import nn", "from other import nn", True),
        ("nn.Linear(8, 1)", "nn.Linear(8, 1, False)", True),
    ],
)
def test_a_version_covers_what_a_function_uses_and_no_more(old, new, matters):
    before, after = (
        version_of(text.encode(), ["make_policy"]) for text in (RECIPE, RECIPE.replace(old, new))
    )
    assert (before != after) == matters


def test_a_run_keeps_its_recipe_its_env_and_nothing_else(cli, tmp_path, monkeypatch):
    (tmp_path / "private.py").write_text("KEY = 'hunter2'")
    monkeypatch.setenv("TOKEN", "hunter2")
    monkeypatch.setattr("sys.argv", ["/usr/bin/toolkit", "train", "mine.py"])
    git("init")
    git("add", "mine.py")
    git("commit", "-m", "Begin")
    assert cli(f"{TRAIN} --out untracked")[0] == 0
    git("add", "world.py")
    git("commit", "-m", "Add the env")
    cli(f"{TRAIN} --out clean")
    edit("world.py", "9.0", "3.0")
    cli(f"{TRAIN} --out edited")
    starts = [summary(tmp_path / name)["starts"][0] for name in ("untracked", "clean", "edited")]
    assert [start["repository"]["clean"] for start in starts] == [False, True, False]
    assert starts[1]["repository"]["commit"] == git("rev-parse", "HEAD")
    assert starts[1]["command"] == ["toolkit", "train", "mine.py"]
    assert starts[1]["packages"]["gymnasium"] == metadata.version("gymnasium")
    copies = {file.name: file.read_text() for file in (tmp_path / "clean").rglob("*.py")}
    assert copies == {"mine.py": RECIPE, "world.py": ENV}
    assert not any(b"hunter2" in content for content in contents(tmp_path / "clean").values())


def test_a_stock_env_records_its_simulator_and_no_code(cli, tmp_path):
    cli("train ppo --env Hopper-v5 --collector inline --steps 8 --frames 8 --eval-episodes 1 --out run")
    [start] = summary(tmp_path / "run")["starts"]
    assert (start["code"], start["preset"]) == ({}, "hopper")
    assert start["packages"]["mujoco"] == metadata.version("mujoco")


def test_an_edited_policy_opens_as_it_was_or_is_refused(cli, tmp_path, capsys):
    cli(f"{TRAIN} --out run")
    action = toolkit.load_policy("run", trust_code=True).act(SEEN)
    edit("mine.py", "so that it is quick", "small")
    assert toolkit.load_policy("run", network="mine.py:make_policy").act(SEEN) == action
    assert capsys.readouterr().err == ""

    edit("mine.py", "layers", "stack")
    assert toolkit.load_policy("run", network="mine.py:make_policy").act(SEEN) == action
    assert "It acts the same on trial inputs" in capsys.readouterr().err

    edit("mine.py", "nn.ReLU", "nn.Tanh")
    [copy] = Path("run").glob("code/*/mine.py")
    for command in ("eval run --env world.py:make", "export run --to p.pt2", "video run --env world.py:make"):
        status, _, errors = cli(f"{command} --network mine.py:make_policy")
        assert (status, f"--network {copy}:make_policy" in errors) == (2, True), errors
    for run in ("run", "run/best.pt"):
        assert toolkit.load_policy(run, trust_code=True).act(SEEN) == action
        assert "the run's copy is used" in capsys.readouterr().err
    before = contents(tmp_path / "run")
    status, _, errors = cli("resume run --recipe mine.py --env world.py:make --frames 16")
    assert (status, f"--recipe {copy}" in errors, contents(tmp_path / "run")) == (2, True, before)
    assert cli(f"resume run --recipe {copy} --env world.py:make --frames 16")[0] == 0


def test_an_encoder_that_acts_otherwise_is_refused_though_it_has_no_file(tmp_path):
    def with_bend(bend):
        return lambda space: nn.Sequential(nn.Linear(4, 4), bend())

    run = ppo.train(small_config(encoder=with_bend(nn.ReLU), frames=32, out=tmp_path / "run")).path
    assert toolkit.load_policy(run, encoder=with_bend(nn.ReLU)).act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(InputError, match="acts otherwise"):
        toolkit.load_policy(run, encoder=with_bend(nn.Tanh))


def test_compare_keeps_versions_apart_but_not_comments_or_labels(cli, tmp_path):
    edits = [("A small one.", "Tiny."), ("answer=1", "answer=2"), ("mine", "mine")]
    for seed, change in enumerate(edits, 1):
        cli(f"{TRAIN} --seed {seed} --note job{seed} --out runs/{seed}")
        edit("mine.py", *change)
    edit("world.py", "9.0", "3.0")
    cli(f"{TRAIN} --seed 4 --out runs/4")
    result = toolkit.compare("runs")
    assert sorted(group["runs"] for group in result.groups) == [["runs/1", "runs/2"], ["runs/3"], ["runs/4"]]
    assert (len({group["task"] for group in result.groups}), len(result.pairs)) == (2, 1)


def test_a_resume_with_other_code_says_so_and_keeps_both(cli, tmp_path):
    cli(f"{TRAIN} --out run")
    cli(f"{TRAIN} --out run --resume --frames 16")
    edit("mine.py", "answer=1", "answer=2")
    status, _, errors = cli(f"{TRAIN} --out run --resume --frames 24")
    assert (status, "other code than it had, for its recipe." in errors) == (0, True)
    starts = json.loads((tmp_path / "run/summary.json").read_text())["starts"]
    assert [start["frames"] for start in starts] == [0, 16]
    assert [
        (tmp_path / "run" / s["code"]["recipe"]["copy"]).read_text().count("answer=1") for s in starts
    ] == [1, 0]


def test_a_sweep_records_what_train_does_and_an_imported_file_counts(cli, tmp_path):
    (tmp_path / "bends.py").write_text("from torch import nn\n\nBEND, OTHER = nn.ReLU, 1\nUNUSED = 1\n")
    edit("mine.py", "BEND = nn.ReLU", "from bends import BEND")
    cli(f"{TRAIN} --seed 1 --out runs/1")
    edit("bends.py", "UNUSED = 1", "UNUSED = 2")
    assert cli(f"{TRAIN.replace('train', 'sweep')} --seeds 2 --out runs/swept")[0] == 0
    trained, swept = (summary(tmp_path / "runs" / name)["starts"][0] for name in ("1", "swept/seed-2"))
    assert (swept["code"], swept["command"]) == (trained["code"], trained["command"])
    assert trained["code"].keys() == {"recipe", "policy", "env"}
    assert "mujoco" not in trained["packages"]
    edit("bends.py", "ReLU", "Tanh")
    assert (
        "had an earlier version" in cli(f"{TRAIN.replace('train', 'sweep')} --seeds 2 3 --out runs/swept")[2]
    )
    assert sorted(len(group["runs"]) for group in toolkit.compare("runs").groups) == [1, 2]


def test_no_code_that_a_checkpoint_names_beside_its_agent_is_imported(tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    checkpoint = last_checkpoint(ppo.train(small_config(frames=32, out=tmp_path / "run")).path)
    checkpoint["model"]["network"] = "trap.py:make"
    checkpoint["starts"][0]["code"] = {"policy": {"file": "trap.py", "version": "0", "copy": "trap.py"}}
    torch.save(checkpoint, tmp_path / "forged.pt")
    assert toolkit.load_policy("forged.pt").act([0, 0, 0, 0]) in (0, 1)
