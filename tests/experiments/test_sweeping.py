import dataclasses
import json
import os
import signal
import subprocess
import sys

import gymnasium
import psutil
import pytest
import torch

import toolkit
from tests.experiments.conftest import QUICK, RECIPES
from tests.helpers import (
    SMALL,
    contents,
    is_gone,
    last_checkpoint,
    random_decisions,
    small_config,
    summary,
    wait_until,
)
from tests.tiny_envs import Counter, Faulty
from toolkit.config import setting
from toolkit.config.user_code import open_recipe
from toolkit.experiments.sweeping import machines
from toolkit.experiments.sweeping.points import Plan
from toolkit.experiments.sweeping.ranges import search_space
from toolkit.experiments.sweeping.search import Search
from toolkit.recipes import a3c, ppo

SETTINGS = SMALL | {"preset": "none", "collector": "inline", "device": "cpu"}
FLAGS = "--collector inline --preset none --envs 2 --steps 8 --epochs 1 --eval-episodes 1 --device cpu"


def test_a_grid_gives_the_runs_that_train_gives_and_is_not_run_twice(cli, tmp_path):
    command = f"sweep ppo --seeds 1 2 --grid hidden=[[4,4],[8]] --out s {FLAGS} --grid lr=1e-3 --frames 32"
    status, output, errors = cli(command)
    assert (status, output.count("finished")) == (0, 4), errors
    cli(f"train ppo {FLAGS} --hidden 4 4 --lr 1e-3 --seed 2 --frames 32 --out alone")
    [run] = (tmp_path / "s").glob("hidden=_4,4_*/seed-2")
    weights = [last_checkpoint(path)["model_state_dict"] for path in (run, tmp_path / "alone")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    before = contents(tmp_path / "s")
    assert cli(command)[:2] == (0, output)
    status, _, errors = cli(f"{command} --gamma 0.5")
    assert (status, "was run with --gamma 0.99, not 0.5" in errors) == (2, True)
    cli("copy ppo --to mine.py")
    assert "was made by ppo, not mine" in cli(command.replace("ppo", "mine.py"))[2]
    assert "was run with --eval-episodes 1" in cli(command.replace("episodes 1", "episodes 2"))[2]
    assert "was run with --frames 32" in cli(command.replace("32", "16"))[2]
    assert contents(tmp_path / "s") == before
    assert cli(command.replace("32", "48").replace("--seeds 1 2", "--seeds 2"))[0] == 0
    assert summary(run)["frames"] == 48
    assert len(toolkit.compare(tmp_path / "s").groups) == 4


def test_failed_trials_do_not_stop_the_rest(tmp_path):
    grid = {"env_kwargs.fault": ["raise", "exit", "none at all"]}
    env = {"env": Faulty, "env_kwargs": {"after": 10}}
    runs = toolkit.sweep(ppo, out=tmp_path, seeds=[1], grid=grid, jobs=1, **SETTINGS, **env).runs
    found = {run["settings"]["env_kwargs.fault"]: (run["status"], run["score"]) for run in runs}
    assert found == {"raise": ("failed", None), "exit": ("failed", None), "none at all": ("finished", 3)}
    assert "exit code 3" in runs[0]["error"]
    assert "the simulator broke" in runs[2]["error"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid lrr=1,2", "Did you mean lr?"),
        ("--grid lr=0.1,fast", "--lr must be a number"),
        ("--grid lr=0.1,1e-1", "twice"),
        ("--grid lr", "NAME=VALUES"),
        ("--grid lr=0.1 --lr 0.2", "both fixed and varied"),
        ("--grid hidden=[[1,2", "not a TOML list"),
        ("--seed 4", "Use --seeds"),
        ("--seeds 1 1", "each once"),
        ("--search lr=0:1:log", "LOW above 0"),
        ("--search gamma=0.5:2", "--gamma must be at most 1"),
        ("--search lr=0.1:1 --grid gamma=0.5", "not both"),
        ("--search envs", "envs has no range of its own"),
        ("--search gama", "Did you mean gamma?"),
        ("--search lr --lr 0.1", "both fixed and varied"),
    ],
)
def test_bad_input_is_refused_before_any_run(cli, tmp_path, flags, message):
    status, _, errors = cli(f"sweep ppo --out s {flags}")
    assert (status, message in errors, list(tmp_path.iterdir())) == (2, True, []), errors


def test_a_study_gives_each_recipe_what_it_has_and_takes_more_recipes_later(cli, tmp_path):
    flags = "--grid env=CartPole-v1,Acrobot-v1 --seeds 1 --max-episode-steps 5 --frames 16 --out s"
    flags += " --collector inline --preset none --envs 2 --steps 8 --eval-episodes 1 --device cpu"
    assert cli(f"sweep dqn {flags}")[0] == 0
    before = contents(tmp_path / "s")
    status, output, errors = cli(f"sweep ppo dqn {flags} --grid epochs=1,2")
    assert (status, output.count("finished"), "dqn runs without --epochs" in errors) == (0, 6, True), errors
    assert contents(tmp_path / "s").items() > before.items()
    assert "2 done already" in cli(f"sweep ppo {flags} --grid epochs=1")[2]
    groups = toolkit.compare("s").groups
    assert sorted(group["method"] for group in groups) == sorted(
        ["dqn", "ppo, epochs=1", "ppo, epochs=2"] * 2
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ppo sac", "different envs by default"),
        ("ppo ppo", "a name of its own"),
        ("ppo dqn --search", "one recipe"),
    ],
)
def test_a_study_that_makes_no_sense_is_refused(cli, tmp_path, words, message):
    status, _, errors = cli(f"sweep {words} --out s")
    assert (status, message in errors, list(tmp_path.iterdir())) == (2, True, []), errors


def test_a_time_limit_is_a_runs_whole_budget(tmp_path):
    def swept(seconds):
        [run] = toolkit.sweep(
            "ppo", out=tmp_path, seeds=[1], **SETTINGS | {"frames": 10**9}, time_limit=seconds
        ).runs
        assert (run["status"], run["score"] > 0) == ("finished", True)
        return summary(run["path"])

    first = swept(0.01)
    assert swept(0.01) == first
    more = first["wall_s"] + 1
    assert swept(more)["time_budget"] == pytest.approx(more)
    assert not any("Unfinished" in warning for warning in toolkit.compare(tmp_path).warnings)


@pytest.mark.parametrize("name", [*RECIPES, "mappo", "selfplay"])
def test_every_recipe_has_ranges_that_it_accepts(name, tmp_path):
    recipe = open_recipe(name)
    space = search_space(
        True, recipe.Config(**{"env": "CartPole-v1"} if name in ("bc", "iql") else {}), {"gamma"}
    )
    assert ("lr" in space, "gamma" in space) == (True, False)
    search = Search(space, Plan(recipe, None, {}, list(space)).trial, tmp_path, [1])
    assert len({config.lr for config in search._examples}) == 2


def test_own_ranges_are_for_what_has_an_effect():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(ppo.Config):
        regret: float = setting(0.5, "", search="0:2")
        doubt: float = setting(0.5, "", least=0, most=1)
        clip: float = 0.3

    discrete, box = (search_space(True, Config(env=env), ()) for env in ("CartPole-v1", "Pendulum-v1"))
    assert (box.keys() - discrete.keys(), "doubt" in box) == ({"log_std"}, False)
    named = search_space({"Regret": None, "doubt": None, "clip": None, "lr": [1]}, Config(), ())
    assert named == {"regret": "0.0:2.0", "doubt": "0.0:1.0", "clip": "0.1:0.4", "lr": [1]}


def test_trials_share_the_cores_and_the_cards(monkeypatch):
    monkeypatch.setattr(machines, "usable_cpus", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert machines.placements([small_config()], None, 20) == [{"cores": 1}] * 8
    assert (
        machines.placements([small_config(collector="async")], None, 20) == [{"cores": 1, "workers": 1}] * 8
    )
    assert machines.placements([small_config(collector="async")], None, 2) == [{"cores": 4, "workers": 4}] * 2
    assert machines.placements([small_config(workers=4)], None, 20) == [{"cores": 4}] * 2
    assert machines.placements([a3c.Config()], None, 20) == [{"cores": 8}]
    slots = machines.placements([small_config(device="auto", ranks=2)], 3, 20)
    assert [slot["device"] for slot in slots] == ["cuda:0", "cuda:2", "cuda:0"]


def test_a_search_prunes_confirms_and_goes_on(tmp_path):
    def paying(pay):
        return gymnasium.wrappers.TransformReward(Counter(), lambda _: pay)

    settings = SETTINGS | {"env": paying, "frames": 4000, "epochs": 1, "minibatch": 32}
    options = {"out": tmp_path, "seeds": [1], "search": {"env_kwargs.pay": "0.0:1.0"}, "jobs": 1}
    result = toolkit.sweep("ppo", trials=5, **options, **settings)
    trials = json.loads((tmp_path / "search.json").read_text())["trials"]
    pays = [trial["params"]["env_kwargs.pay"] for trial in trials]
    assert result.best == {"env_kwargs.pay": max(pays)}
    assert [(run["path"].name, run["score"]) for run in result.runs] == [
        ("seed-1", pytest.approx(3 * max(pays)))
    ]
    assert (pays[3] < sorted(pays[:3])[1], trials[3]["status"]) == (True, "pruned")
    assert summary(tmp_path / "search/trial-003")["frames"] < 4000
    assert [len(group["runs"]) for group in toolkit.compare(tmp_path).groups] == [1]
    before = contents(tmp_path / "search")
    toolkit.sweep("ppo", trials=6, **options, **settings)
    assert json.loads((tmp_path / "search.json").read_text())["trials"][:5] == trials
    assert contents(tmp_path / "search").items() > before.items()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_sweeps_with_its_own_processes(tmp_path, recipe):
    settings = (
        QUICK | RECIPES[recipe] | {"ppo": {"collector": "async"}, "reinforce": {"ranks": 2}}.get(recipe, {})
    )
    if recipe in ("bc", "iql"):
        settings["data"] = random_decisions(RECIPES[recipe], tmp_path.with_suffix(".npz"))
    [run] = toolkit.sweep(recipe, out=tmp_path, seeds=[4], **settings).runs
    assert (run["status"], summary(tmp_path / "seed-4")["recipe"]) == ("finished", recipe), run["error"]


@pytest.mark.slow
def test_a_copied_recipe_sweeps(cli, tmp_path):
    cli("copy ppo")
    assert cli(f"sweep my_ppo.py --seeds 1 --frames 16 --out s {FLAGS}")[0] == 0
    assert summary(tmp_path / "s/seed-1")["recipe"] == "my_ppo"


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_sweep_saves_leaves_no_process_and_goes_on(cli, tmp_path, number, status):
    command = f"sweep ppo --seeds 1 2 3 --jobs 2 --out s {FLAGS} --frames"
    process = psutil.Popen(
        [sys.executable, "-m", "toolkit", *command.split(), "1e9"],
        start_new_session=True,
        stderr=subprocess.DEVNULL,
    )
    runs = [tmp_path / f"s/seed-{seed}" for seed in (1, 2)]
    try:
        wait_until(
            lambda: all((r / "metrics.jsonl").exists() and (r / "metrics.jsonl").stat().st_size for r in runs)
        )
        children = process.children(recursive=True)
    finally:
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    assert process.wait(60) == status
    wait_until(lambda: all(map(is_gone, children)))
    assert [summary(run)["status"] for run in runs] == ["interrupted"] * 2
    assert cli(command, max(summary(run)["frames"] for run in runs) + 16)[1].count("finished") == 3
    assert "Resuming at" in (tmp_path / "s/seed-1.log").read_text()
