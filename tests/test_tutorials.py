"""Each tutorial is followed as it is written, and must give the results that it describes."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, rows, summary

TUTORIALS = sorted((Path(__file__).parent.parent / "docs/tutorials").glob("*.md"))


def score(run):
    return summary(Path(run))["evaluation"]["return_mean"]


def only_run():
    [run] = Path("runs").iterdir()
    return run


def first_agent(printed):
    assert score("runs/cartpole") > 80  # random actions get 22
    assert summary(Path("runs/cartpole"))["frames"] > 12_000
    assert len(json.loads(printed[1].splitlines()[-1])["returns"]) == 10
    assert float(printed[3]) > 100
    assert {summary(run)["recipe"] for run in Path("runs").iterdir()} == {"ppo", "my_ppo"}


def own_env(printed):
    assert "masked" in printed[0]
    assert (
        rows(Path("runs/corridor"))[-1]["episode_length"] < rows(Path("runs/corridor"))[0]["episode_length"]
    )
    assert Path("corridor.gif").read_bytes().startswith(b"GIF")


def own_network(printed):
    assert (
        "network.encoder.module.project.weight" in last_checkpoint(Path("runs/fourier"))["model_state_dict"]
    )
    assert score("runs/fourier") > 60
    assert printed[-1] == "1"  # the pole falls to the right


def own_loop(printed):
    first, last = map(ast.literal_eval, re.findall(r"\[.*?\]", printed[0]))
    assert np.mean(last) > 2 * np.mean(first)
    assert score("runs/own") > 60


def new_algorithm(printed):
    assert last_checkpoint(Path("runs/optimist"))["config"]["regret"] == 0.25
    half, whole = (
        last_checkpoint(Path(f"runs/regret/regret={x}/seed-1"))["model_state_dict"] for x in (0.5, 1)
    )
    assert not torch.equal(half["network.actor.0.weight"], whole["network.actor.0.weight"])
    assert "regret=0.5" in printed[-1]


def seeds_and_comparison(printed):
    assert printed[1].count("finished") == 6
    assert "normalised between random play" in printed[2]
    assert "normalised by ranges.csv" in printed[3]
    assert "pessimist & " in Path("figures/area/table.tex").read_text()
    assert Path("figures/aggregate.pdf").read_bytes().startswith(b"%PDF")
    assert re.search(r"Winner: lr=\S+ trust=", printed[5])
    assert {line.split()[0] for line in printed[6].splitlines()} == {"pessimist", "ppo", "a2c"}


def preemption(printed):
    assert printed[0] == "exit status 143"
    assert [row["frames"] for row in rows(only_run())] == list(range(256, 12_033, 256))


def deployment(printed):
    best, last = (toolkit.load_policy("runs/pendulum", checkpoint=which) for which in ("best", "last"))
    from_onnx, from_program = (
        list(map(float, re.findall(r"-?\d+\.\d*(?:e-\d+)?", printed[i]))) for i in (2, 4)
    )
    assert from_onnx == pytest.approx([best.act([1, 0, 0])[0], best.act([0, 1, -2])[0]], abs=1e-4)
    assert from_program == pytest.approx([last.act([1, 0, 0])[0]], abs=1e-3)
    assert b"ftyp" in Path("pendulum.mp4").read_bytes()[:12]


def inventory(printed):
    assert "sum: costs.holding, costs.shortage, costs.delivery, stockout" in printed[1]
    assert "Figures: costs.delivery" in printed[2]
    rule, policy = map(int, re.findall(r"\d+", printed[3]))
    assert policy < 0.95 * rule
    short, full = map(int, re.findall(r"\d+", printed[4])[:2])
    assert short > full == 0
    assert "probabilities" in printed[5]


def from_sb3(printed):
    assert float(printed[0].split()[1]) > 60
    assert {last_checkpoint(run)["config"]["steps"] for run in Path("runs").iterdir()} == {2048, 128}


def from_torchrl(printed):
    assert summary(Path("runs/dqn"))["best_return"] > 60
    assert summary(Path("runs/dqn"))["frames"] == 16_000
    assert "agrees with the policy" in printed[0]
    assert printed[-1] == "1 0"


def recorded_data(printed):
    assert score("runs/recording") > 9
    assert len(ast.literal_eval(printed[2])) == 11
    assert float(re.search(r"Score: (\S+)", printed[3])[1]) > 8


def from_a_log(printed):
    found = json.loads(printed[2])
    assert found["estimate_low"] > found["logged"]
    empty, full = map(int, re.findall(r"\d+", printed[4]))
    assert empty > 2 > full


def a_game(printed):
    assert "Recipe: selfplay" in printed[0]
    assert json.loads(printed[2])["sides"]["first"]["losses"] == 0
    assert printed[3].endswith("You lose: first 1, second -1")
    assert printed[4] == "2"


def navigation(printed):
    assert rows(Path("runs/rooms"))[-1]["episode_spl"] > rows(Path("runs/rooms"))[0]["episode_spl"]
    assert re.search("(?m)^held-out rooms ", printed[-2])
    assert Path("runs/rooms/paths.png").exists()
    assert Path("found.mp4").exists()


def at_a_small_budget(code, page):
    """Enough to learn something. The pages that are named run as they are."""
    if page not in ("from-torchrl", "inventory", "recorded-data", "from-a-log", "a-game"):
        budget = {"seeds-and-comparison": "600", "new-algorithm": "600", "navigation": "100k"}.get(
            page, "12000"
        )
        code = re.sub(r"(?<=frames[ =])(?!120k)[\d_]+k?", budget, code).replace("120k", "16k")
        code = re.sub(r"(?m)^(toolkit train .*--out \S+)$", rf"\1 --frames {budget}", code)
    return code.replace("--seeds 1 2 3", "--seeds 1").replace("--trials 8", "--trials 2")


def apply_diff(file, diff):
    for hunk in diff.split("@@\n"):
        old, new = ("".join(x[1:] for x in hunk.splitlines(True) if x[0] != sign) for sign in "+-")
        assert file.read_text().count(old) == 1, old
        file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_it_gives_what_it_describes(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    printed = []
    for language, file, code in re.findall(r'(?s)```(\w+)(?: title="(.+?)")?\n(.*?)```', page.read_text()):
        if language == "diff":
            apply_diff(Path(file), code)
        elif file:
            Path(file).write_text(at_a_small_budget(code, page.stem))
        else:
            command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            code = at_a_small_budget(code, page.stem)
            done = subprocess.run([*command, code], capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            printed.append(done.stdout.strip())
    globals()[page.stem.replace("-", "_")](printed)
