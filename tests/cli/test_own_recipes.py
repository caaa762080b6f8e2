"""A user's recipe under `toolkit train` and `toolkit resume`."""

from pathlib import Path

import pytest

from tests.helpers import last_checkpoint, rows

SMALL = "--frames 32 --envs 2 --steps 8 --hidden 4 --eval-episodes 1 --collector inline"


@pytest.fixture
def mine(cli):
    cli("copy ppo --to mine.py")
    source = Path("mine.py").read_text()
    noting = "        for batch in run.batches(collector):\n"
    Path("mine.py").write_text(source.replace(noting, noting + "            run.log(mine=1)\n"))
    Path("mine.toml").write_text('[quick]\nenv = "Acrobot-v1"\nlr = 0.25\n')


@pytest.mark.usefixtures("mine")
def test_presets_come_from_the_file_beside_it_and_then_from_the_original(cli):
    for out, flags, lr in (("a", "--env Acrobot-v1", 0.25), ("b", "--preset quick", 0.25), ("c", "", 1e-3)):
        assert cli(f"train mine.py {SMALL} --out {out} {flags}")[0] == 0
        assert (rows(Path(out))[0]["lr"], rows(Path(out))[0]["mine"]) == (lr, 1)
    assert "Did you mean quick? It has: quick, " in cli("train mine.py --preset quik")[2]


@pytest.mark.usefixtures("mine")
def test_it_resumes_with_its_own_code_but_only_when_asked(cli):
    cli(f"train mine.py {SMALL} --out run")
    status, _, errors = cli("resume run --frames 48")
    assert (status, "Name it again with --recipe, or pass --trust-code" in errors) == (2, True)
    assert cli("resume run --frames 48 --trust-code")[0] == 0
    Path("mine.py").rename("moved.py")
    assert cli("resume run --frames 64 --recipe moved.py")[0] == 0
    assert [row["frames"] for row in rows(Path("run")) if "mine" in row] == [16, 32, 48, 64]
    assert "made by mine, not ppo" in cli("resume run --frames 80 --recipe ppo")[2]


def test_an_env_that_the_file_defines_as_its_default_is_found_again(cli):
    Path("task.py").write_text(
        "from dataclasses import dataclass\n"
        "from tests.tiny_envs import Counter\n"
        "from toolkit.config import Env\n"
        "from toolkit.recipes import ppo\n"
        "class Own(Counter): pass\n"
        "@dataclass(frozen=True, kw_only=True)\n"
        "class Config(ppo.Config):\n"
        "    env: Env = Own\n"
        "def train(config, each_batch=None):\n"
        "    return ppo.train(config, each_batch)\n"
    )
    assert cli(f"train task.py {SMALL} --out run")[0] == 0
    assert cli("resume run --frames 48 --recipe task.py")[0] == 0
    assert last_checkpoint(Path("run"))["frames"] == 48


def test_a_file_that_is_no_recipe_is_refused(cli):
    Path("empty.py").write_text("")
    assert "name a file with Config and train" in cli("train empty.py")[2]
    assert "There is no file absent.py" in cli("train absent.py")[2]


@pytest.mark.usefixtures("mine")
def test_mistakes_in_its_preset_file_are_named(cli):
    Path("mine.toml").write_text("gamma = 0.5\n[quick]\nwidht = 3\n")
    assert "mine.toml has no effect. Put it under a preset's [name]" in cli(f"train mine.py {SMALL}")[2]
    assert "In the preset quick: There is no setting 'widht'" in cli("train mine.py --preset quick")[2]
