import csv
import importlib
import itertools
import json
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import toolkit
from tests.experiments.conftest import QUICK, RECIPES
from tests.helpers import contents, is_gone, last_checkpoint, random_decisions, rows, summary, wait_until
from tests.tiny_teams import Relay
from toolkit.config.toml import read_toml
from toolkit.experiments.sweeping.genes import genes_of, named
from toolkit.recipes import ppo, sac

FLAGS = (
    "--collector inline --preset none --envs 2 --steps 8 --epochs 1 --eval-episodes 2 --device cpu --hidden 4"
)
COMMAND = f"sweep ppo --population 4 --evolve lr=1e-3:1e-1:log entropy --every 32 --frames 96 {FLAGS}"
COMMAND += " --lr-schedule constant --out"


def history(out):
    return json.loads((out / "population-1/population.json").read_text())["rounds"]


def weights(run):
    return last_checkpoint(run)["model_state_dict"]


def test_the_worst_is_replaced_by_a_changed_copy_of_the_best(cli, tmp_path):
    status, output, errors = cli(f"{COMMAND} p")
    assert status == 0, errors
    rounds, best = history(tmp_path / "p"), tmp_path / "p/best/seed-1"
    assert [[member["frames"] for member in members] for members in rounds] == [[n] * 4 for n in (32, 64, 96)]
    for before, after in itertools.pairwise(rounds):
        [(old, new)] = [
            (old, new) for old, new in zip(before, after, strict=True) if old["run"] != new["run"]
        ]
        parent, scores = before[new["parent"]], [member["score"] for member in before]
        assert (old["score"], parent["score"]) == (min(scores), max(scores))
        for name, value in new["settings"].items():
            assert 1.19 < max(value / parent["settings"][name], parent["settings"][name] / value) < 2.51
    with open(tmp_path / "p/population-1/schedule.csv") as file:
        schedule = list(csv.DictReader(file))
    assert [row["lr"] for row in rows(best)] == pytest.approx(
        [float(row["lr"]) for row in schedule for _ in "ab"]
    )
    assert summary(best)["evaluation"]["return_mean"] == max(member["score"] for member in rounds[-1])
    assert Image.open(tmp_path / "p/population-1/lineage.png").size == (800, 780)
    assert len(toolkit.compare(tmp_path / "p").groups) == 1

    before = contents(tmp_path / "p")
    assert cli(f"{COMMAND} p")[:2] == (0, output)
    assert "holds a population with" in cli(f"{COMMAND} p".replace("every 32", "every 16"))[2]
    assert "was run with --gamma 0.99" in cli(f"{COMMAND} p --gamma 0.5")[2]
    assert contents(tmp_path / "p") == before


def test_the_winners_of_several_seeds_are_compared_as_one_method(cli, tmp_path):
    command = COMMAND.replace("population 4", "population 2 --seeds 1 2").replace("frames 96", "frames 64")
    assert cli(f"{command} p")[0] == cli(f"train ppo {FLAGS} --frames 64 --out fixed")[0] == 0
    groups = toolkit.compare(tmp_path / "p", tmp_path / "fixed").groups
    assert [("lr=evolved" in group["label"], len(group["scores"])) for group in groups] == [
        (False, 1),
        (True, 2),
    ]


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_killed_population_ends_as_one_that_was_left_alone(number, cli, tmp_path):
    command = COMMAND.replace("population 4", "population 2")
    process = psutil.Popen(
        [sys.executable, "-m", "toolkit", *f"{command} killed".split()], stderr=subprocess.DEVNULL
    )
    wait_until(lambda: process.poll() is not None or any(tmp_path.glob("killed/*/member-*-round-002")))
    children = process.children(recursive=True)
    process.send_signal(number)
    assert process.wait(60)
    wait_until(lambda: all(map(is_gone, children)))
    assert [cli(f"{command} {out}")[0] for out in ("killed", "whole")] == [0, 0]
    assert history(tmp_path / "killed") == history(tmp_path / "whole")
    torch.testing.assert_close(*(weights(tmp_path / out / "best/seed-1") for out in ("killed", "whole")))


@pytest.mark.parametrize(
    "name",
    [
        "sac",
        *(pytest.param(x, marks=pytest.mark.slow) for x in [*RECIPES, "mappo", "selfplay"] if x != "sac"),
    ],
)
def test_a_copy_trains_with_its_new_rate_in_any_recipe(name, tmp_path):
    own = RECIPES.get(
        name, {"env": Relay if name == "mappo" else "open_spiel:kuhn_poker", "collector": "inline"}
    )
    own = own | {"lr_schedule": "constant"}
    data = {"data": random_decisions(own, tmp_path / "data.npz")} if name in ("bc", "iql") else {}
    settings = (
        QUICK | own | data | {"frames": 6000 if name == "a3c" else 128, "log_every": 0, "preset": "none"}
    )
    settings |= (
        {"env": "CartPole-v1" if name in ("dqn", "a3c") else "Pendulum-v1"} if "env" not in own else {}
    )
    recipe, every = importlib.import_module(f"toolkit.recipes.{name}"), settings["frames"] // 2
    toolkit.sweep(recipe, out=tmp_path, population=2, evolve=["lr"], every=every, **settings)
    [copy] = [member for member in history(tmp_path)[1] if member["run"].endswith("002")]
    saved = last_checkpoint(run := tmp_path / "population-1" / copy["run"])
    state = (
        saved["optimizer_state_dict"]
        or saved["tracked"]["learner_runner" if name == "mappo" else "learner_player"]
    )
    rates = [read_toml(run / "config.toml")["lr"], *(group["lr"] for group in state["param_groups"])]
    assert rates == pytest.approx([copy["settings"]["lr"]] * len(rates), rel=1e-5)
    assert saved["frames"] >= settings["frames"]


def fails_at_high_rates(config, each_batch=None):
    if config.lr > 0.01:
        raise FloatingPointError("It diverged.")
    return ppo.train(config, each_batch)


def test_members_that_fail_are_replaced(tmp_path):
    recipe = type("Recipe", (), {"Config": ppo.Config, "train": staticmethod(fails_at_high_rates)})
    settings = QUICK | RECIPES["ppo"] | {"every": 32, "out": tmp_path, "evolve": {"lr": "1e-4:1:log"}}
    assert toolkit.sweep(recipe, population=5, **settings).runs[0]["status"] == "finished"
    first, second = history(tmp_path)
    failed = [index for index, member in enumerate(first) if "diverged" in member["error"]]
    assert len(failed) > 1
    assert all(first[second[index]["parent"]]["score"] is not None for index in failed)


def test_changes_keep_to_each_settings_range_and_type():
    config, generator = ppo.Config(preset="none", epochs=1), np.random.default_rng(0)
    genes = genes_of(named(["Gamma", "gae-lambda", "clip=0.1:0.9", "epochs"]), config)
    values = {name: gene.first(generator) for name, gene in genes.items()}
    assert 0.97 <= values["gamma"] <= 0.9967
    for _ in range(300):
        values = {name: gene.changed(values[name], generator) for name, gene in genes.items()}
        assert ppo.Config(preset="none", **values).epochs == values["epochs"]
    assert "tau" in genes_of({"tau": None}, sac.Config())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--population 4 --evolve lr", "needs all three"),
        ("--population 1 --evolve lr --every 32", "at least 2"),
        ("--population 4 --evolve hidden --every 32", "no setting hidden that can change in mid-run"),
        ("--population 4 --evolve entopy --every 32", "Did you mean entropy"),
        ("--population 4 --evolve lr=0:1:log --every 32", "LOW above 0"),
        ("--population 4 --evolve lr, entropy --every 32", "spaces only between entries"),
        ("--population 4 --evolve lr=0,001:0,01 --every 32", "decimal"),
        ("--population 4 --evolve gamma=0.5:2 --every 32", "--gamma must be at most 1"),
        ("--population 4 --evolve target_kl --every 32", "--target-kl is not set"),
        ("--population 4 --evolve lr=0.1:1 --lr 0.5 --every 32", "both fixed and varied"),
        ("--population 4 --evolve lr --every 8", "from one batch"),
        ("--population 4 --evolve lr --every 32 --grid gamma=0.5,0.9", "Give one of"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, message, cli, tmp_path):
    status, _, errors = cli(f"sweep ppo {FLAGS} --frames 96 --out p {flags}")
    assert (status, message in errors, (tmp_path / "p").exists()) == (2, True, False), errors


@pytest.mark.slow
@pytest.mark.ray
def test_a_population_on_ray_is_the_one_that_local_processes_make(cli, tmp_path):
    assert [cli(f"{COMMAND} {flags}")[0] for flags in ("ray --ray", "here")] == [0, 0]
    assert history(tmp_path / "ray") == history(tmp_path / "here")


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.parametrize("varied", ["--grid lr=0.01,0.1", "--search lr=0.01:0.1 --trials 2"])
def test_so_is_a_grid_or_a_search(varied, cli, tmp_path):
    command = f"sweep ppo {varied} --seeds 1 --frames 32 {FLAGS} --out"
    assert [cli(f"{command} {flags}")[0] for flags in ("ray --ray", "here")] == [0, 0]
    remote, local = (sorted((tmp_path / name).rglob("checkpoints")) for name in ("ray", "here"))
    assert len(remote) >= 2
    torch.testing.assert_close(*([weights(own.parent) for own in runs] for runs in (remote, local)))
