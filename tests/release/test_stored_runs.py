"""The runs that commit a0764f4 stored open whole. `runs.py` made them."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import toolkit
from tests.helpers import rows, without_statistics
from tests.release import runs
from toolkit.config.toml import from_stored
from toolkit.experiments.sweeping.points import Plan
from toolkit.recipes import dqn
from toolkit.store.folder import open_checkpoint

RELEASE = Path(__file__).parent / "a0764f4"
BEHAVIOUR = json.loads((RELEASE / "behaviour.json").read_text())
RESUMED = torch.load(RELEASE / "resumed.pt", weights_only=True)


@pytest.mark.parametrize("name", runs.NAMES)
def test_it_acts_as_it_did(name):
    assert runs.behaviour(RELEASE / name) == pytest.approx(BEHAVIOUR[name], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", runs.TRAINED)
def test_it_scores_what_it_scored(name):
    stored = json.loads((RELEASE / name / "summary.json").read_text())["evaluation"]
    scores = toolkit.evaluate(RELEASE / name, episodes=1, seed=1, trust_code=True)
    assert scores["returns"] == pytest.approx(stored["returns"], rel=1e-4)


@pytest.mark.parametrize("name", runs.NAMES)
def test_it_resumes_to_the_weights_that_the_release_reached(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    weights, replay_frames = runs.resume(RELEASE / name)
    assert "warning: files" not in capsys.readouterr().err
    torch.testing.assert_close(
        without_statistics(weights), without_statistics(RESUMED[name][0]), atol=2e-4, rtol=2e-3
    )
    assert replay_frames == RESUMED[name][1]


@pytest.mark.parametrize("name", ["sac", "tqc", "td3", "dqn"])
def test_it_resumes_with_every_frame_of_its_replay_memory(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list((RELEASE / name / "replay").iterdir())
    runs.resume(RELEASE / name)
    assert [row["replay_frames"] for row in rows(tmp_path / name)] == list(range(8, runs.RESUMED_TO + 1, 8))


@pytest.mark.parametrize("name", ["sac", "dqn", "mappo"])
def test_its_config_repeats_it_and_compare_takes_the_two_for_one_method(name, cli, tmp_path):
    shutil.copytree(RELEASE / name, tmp_path / "both/old")
    assert cli(f"train {name} --config both/old/config.toml --seed 2 --out both/new")[0] == 0
    [group] = toolkit.compare(tmp_path / "both").groups
    assert len(group["scores"]) == 2


def test_a_stored_frame_size_shrinks_nothing_without_atari(tmp_path):
    text = (RELEASE / "dqn/config.toml").read_text()
    assert "frame_size = 84" in text
    (tmp_path / "copied.toml").write_text(text)
    assert dqn.Config.from_file(tmp_path / "copied.toml").frame_size is None
    assert from_stored(open_checkpoint(RELEASE / "dqn")["config"])["frame_size"] is None


@pytest.mark.parametrize("name", ["td3", "dqn"])
def test_a_run_that_starts_from_it_scales_as_it_did(name, tmp_path):
    recipe = importlib.import_module(f"toolkit.recipes.{name}")
    settings = {key: runs.TRAINED[name][1].get(key, 1) for key in ("env", "hidden", "frame_stack")}
    settings |= {"preset": "none", "frames": 32, "lr": 0, "eval_episodes": 1, "out": tmp_path}
    recipe.train(config := recipe.Config(**settings, init_from=RELEASE / name))
    assert {config.normalize, config.normalize_rewards, config.layer_norm} == {False}
    assert runs.behaviour(tmp_path) == pytest.approx(BEHAVIOUR[name], rel=1e-4, abs=1e-5)


def test_a_sweep_of_it_goes_on_with_the_defaults_that_it_had(tmp_path):
    settings = runs.SMALL | runs.TRAINED["dqn"][1]
    run = shutil.copytree(RELEASE / "dqn", tmp_path / "run")
    assert Plan(dqn, None, settings, []).trial({}, run).status == "finished"
    with pytest.raises(toolkit.InputError, match="was run with --normalize False"):
        Plan(dqn, None, settings | {"normalize": True}, []).trial({}, run)
