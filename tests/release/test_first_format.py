"""`format-1` is a run as format 1 wrote it. Every later version must open it: never make it again."""

import shutil
import zipfile
from pathlib import Path

import pytest

import toolkit
from tests.helpers import last_checkpoint, rows
from toolkit.recipes import ppo

STORED = Path(__file__).parent / "format-1"


def test_a_format_1_run_acts_evaluates_resumes_and_repeats(cli, tmp_path):
    policy = toolkit.load_policy(STORED)
    assert [policy.act([1, 0, 0.5]).item(), policy.value([1, 0, 0.5])] == pytest.approx(
        [0.15213, -20.3164], rel=1e-4
    )
    assert toolkit.evaluate(STORED, episodes=1, checkpoint="best")["length_mean"] == 20
    run = shutil.copytree(STORED, tmp_path / "run")
    assert cli("resume run --frames 96")[0] == 0
    assert [row["frames"] for row in rows(run)] == [32, 64, 96]
    assert last_checkpoint(run)["optimizer_state_dict"]["state"][0]["step"] == 3 * 4
    assert ppo.Config.from_file(STORED / "config.toml").hidden == (4,)


def test_oversized_files_are_refused_unread(tmp_path):
    (tmp_path / "c.toml").write_text("#" * (2**20 + 1))
    with pytest.raises(toolkit.InputError, match="1 MiB"):
        ppo.Config.from_file(tmp_path / "c.toml")
    with zipfile.ZipFile(tmp_path / "c.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(257 * 2**20))
    with pytest.raises(toolkit.InputError, match="256 MiB"):
        toolkit.load_policy(tmp_path / "c.pt")
