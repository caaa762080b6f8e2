import dataclasses
import runpy
import shutil
import sys

import pytest
import torch

import toolkit
from tests import own_recipe
from tests.helpers import last_checkpoint, rows
from tests.tiny_envs import Match
from toolkit.recipes import sac


def test_it_trains_resumes_and_exports_and_is_imported_only_on_request(cli, tmp_path, monkeypatch):
    script = tmp_path / "bandit.py"
    shutil.copy(own_recipe.__file__, script)
    for frames in (320, 640):
        flags = f"--env tests.tiny_envs:Match --frames {frames} --out run --resume"
        monkeypatch.setattr(sys, "argv", ["bandit.py", *flags.split()])
        runpy.run_path("bandit.py", run_name="__main__")
    assert [row["frames"] for row in rows(tmp_path / "run")] == list(range(64, 641, 64))
    script.write_text("open('imported', 'w').close()\n" + script.read_text())
    for command in ("export run --to a.pt2", "eval run --env tests.tiny_envs:Match"):
        status, _, errors = cli(command)
        assert (status, "--trust-code" in errors) == (2, True)
    assert not (tmp_path / "imported").exists()
    assert cli("export run --to a.onnx --network bandit.py:make_policy")[0] == 0
    assert cli("export run --to a.pt2 --trust-code")[0] == 0
    assert cli("video run --to a.gif --trust-code")[0] == 0
    exported = torch.export.load("a.pt2").module()({"observation": torch.tensor([[-1.0], [1.0]])})
    policy = toolkit.load_policy("run", trust_code=True)
    assert exported["action"].tolist() == [policy.act([-1]), policy.act([1])] == [-1, 0]


@pytest.mark.parametrize(
    "collector",
    ["inline", "sync", "server", "torchrl", pytest.param("ray", marks=[pytest.mark.slow, pytest.mark.ray])],
)
def test_it_learns_under_each_collector(tmp_path, collector):
    result = own_recipe.train(own_recipe.Config(env=Match, frames=640, collector=collector, out=tmp_path))
    assert rows(tmp_path)[0]["episode_return"] < 0.8 < rows(tmp_path)[-1]["episode_return"]
    assert result.evaluation["success"] == 1


@pytest.mark.parametrize(
    "name", ["toolkit.recipes.sac:main", "os:system", "toolkit.recipes.sac.x:make_policy"]
)
def test_only_the_recipes_own_builders_are_trusted(tmp_path, name):
    own_recipe.train(own_recipe.Config(env=Match, frames=1, collector="inline", out=tmp_path))
    checkpoint = last_checkpoint(tmp_path)
    checkpoint["model"]["network"] = name
    torch.save(checkpoint, tmp_path / "changed.pt")
    with pytest.raises(toolkit.InputError, match="--trust-code"):
        toolkit.load_policy(tmp_path / "changed.pt")


def test_its_settings_may_have_names_that_built_in_ones_have(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(own_recipe.Config):
        core: str = "gru"
        targets: str = "soft"

    assert own_recipe.train(Config(env=Match, frames=1, collector="inline", out=tmp_path)).frames == 64


def test_a_copy_that_kept_a_recipes_name_is_not_resumed_by_the_original(cli, monkeypatch):
    shutil.copy(sac.__file__, "mine.py")
    monkeypatch.setattr(sys, "argv", ["mine.py", "--frames", "16", "--eval-episodes", "1", "--out", "run"])
    runpy.run_path("mine.py", run_name="__main__")
    assert "mine.py', is code that would be imported" in cli("resume run")[2]
