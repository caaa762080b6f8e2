"""Frames that were saved are not thrown away."""

import errno
import fcntl
import os
import random
import shutil

import numpy as np
import pytest
import torch

from tests.helpers import contents, last_checkpoint, rows, small_config
from tests.learn.test_replay import Numbered, filled
from tests.recipes.test_off_policy import small_pages, train  # noqa: F401
from toolkit import InputError
from toolkit.recipes import dqn, ppo
from toolkit.store.pages import Pages

pytestmark = pytest.mark.usefixtures("small_pages")
SETTINGS = {"frames": 160, "replay_ratio": 1, "save_every": 48, "compile": "off"}


def held(folder):
    return rows(folder)[-1]["replay_frames"]


@pytest.mark.parametrize("frame_stack", [1, 3])
@pytest.mark.parametrize("lost", [[0], [2], [1, 3]])
def test_lost_pages_cost_only_their_own_steps_also_after_another_save(frame_stack, lost):
    def steps(memory):
        drawn = memory.sample(4000)
        both = [drawn[*side, "observation", "id"].flatten(1) for side in ((), ("next",))]
        return set(map(tuple, torch.cat(both, 1).tolist()))

    memory, _, make_another = filled(12, env=Numbered, envs=2, replay_size=400, frame_stack=frame_stack)
    state = memory.state_dict()
    missing = sum(end - first for first, end, _ in (state["pages"][index] for index in lost))
    for index in lost:
        state["pages"][index] = (*state["pages"][index][:2], "gone")
    (damaged := make_another()).load_state_dict(state)
    (again := make_another()).load_state_dict(damaged.state_dict())
    assert steps(again) == steps(damaged) < steps(memory)
    assert damaged.frames >= memory.frames - missing - 2 * frame_stack * len(lost)


def test_a_full_disk_leaves_the_last_whole_checkpoint_the_last(tmp_path, monkeypatch):
    def fill_the_disk(run):
        def fail(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if run.frames == 112:
            monkeypatch.setattr(Pages, "put", fail)

    config = dqn.Config(
        preset="none", hidden=(4,), steps=16, warm_up=0, eval_episodes=1, **SETTINGS, out=tmp_path
    )
    with pytest.raises(OSError, match="No space"):
        dqn.train(config, fill_the_disk)
    assert (last_checkpoint(tmp_path)["frames"], "replay" in last_checkpoint(tmp_path)["tracked"]) == (
        96,
        True,
    )


@pytest.mark.parametrize("how", ["after a cut copy", "from inside", "through a link"])
def test_a_fork_has_all_the_frames(how, cli, tmp_path, monkeypatch):
    train(dqn, run := tmp_path / "run", **SETTINGS)
    named, page = max(run.glob("checkpoints/*")), last_checkpoint(run)["pages"][0]
    if how == "after a cut copy":
        (tmp_path / "fork/replay").mkdir(parents=True)
        (tmp_path / "fork/replay" / page).write_bytes(b"PK")
    elif how == "from inside":
        monkeypatch.chdir(named.parent)
        named = named.name
    else:
        (tmp_path / "latest.pt").symlink_to(named)
        named = "latest.pt"
    assert cli(f"resume {named} --frames 176 --out {tmp_path}/fork")[0] == 0
    assert held(tmp_path / "fork") == held(run) + 16


def test_a_checkpoint_that_was_copied_away_from_its_pages_is_not_forked(cli, tmp_path):
    train(dqn, tmp_path / "run", **SETTINGS)
    shutil.copy(max(tmp_path.glob("run/checkpoints/*")), "copy.pt")
    status, _, errors = cli("resume copy.pt --out fork")
    assert (status, "replay memory cannot be found" in errors) == (2, True)


def test_like_runs_that_link_to_one_folder_delete_only_their_own_pages(tmp_path):
    (tmp_path / "scratch").mkdir()
    for name, frames in (("short", 160), ("long", 640)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "replay").symlink_to("../scratch")
        train(dqn, tmp_path / name, **SETTINGS | {"frames": frames})
    needed = {page for file in tmp_path.glob("*/checkpoints/*") for page in torch.load(file)["pages"]}
    assert set(os.listdir(tmp_path / "scratch")) == needed
    train(dqn, tmp_path / "short", **SETTINGS | {"frames": 176}, resume=True)
    assert held(tmp_path / "short") == 176


def test_a_recipe_draws_the_same_from_numpy_and_python_after_a_resume(tmp_path):
    def draws(name, frames):
        seen = []
        config = small_config(frames=frames, resume=True, out=tmp_path / name)
        ppo.train(config, lambda _: seen.append((np.random.rand(), random.random())))
        return seen

    whole = draws("whole", 128)
    assert draws("parts", 64) + draws("parts", 128) == whole
    assert len(set(whole)) == 4


def test_a_run_on_another_node_is_seen_by_its_files_lock(tmp_path):
    ppo.train(small_config(out=tmp_path))
    with open(tmp_path / ".toolkit-lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        before = contents(tmp_path)
        with pytest.raises(InputError, match="still going"):
            ppo.train(small_config(out=tmp_path, resume=True, frames=256))
        assert contents(tmp_path) == before


def test_a_replay_folder_on_a_disk_that_is_not_there_is_refused(tmp_path):
    (tmp_path / "replay").symlink_to("unmounted")
    with pytest.raises(InputError, match="Mount or make"):
        train(dqn, tmp_path, **SETTINGS)
