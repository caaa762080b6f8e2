"""What a release offered keeps working, and what it stored opens. `record.py` made the records."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import toolkit
from tests.helpers import last_checkpoint, rows, without_statistics
from tests.release import cases, surface
from toolkit.config.fields import flag

RELEASE = Path(__file__).parent / "851921c"
BEHAVIOUR = json.loads((RELEASE / "behaviour.json").read_text())
NAMES, FLAGS = (json.loads((RELEASE.parent / f"{file}.json").read_text()) for file in ("names", "flags"))
RECORDED = torch.load(RELEASE / "weights.pt", weights_only=True)


def assert_as_recorded(weights, name):
    """To the bit on the kind of machine that made the record, and to rounding on any other."""
    own = 2e-5 if "a2c-gru" in name else 0  # that release's A2C added up a batch's rows in a shuffled order
    tolerance = own if RECORDED["arithmetic"] == cases.arithmetic() else 2e-3
    recorded = without_statistics(RECORDED["weights"][name])
    torch.testing.assert_close(without_statistics(weights), recorded, atol=tolerance, rtol=tolerance)


# Only a game, which no release had, takes other values than before.
LEFT_TO_THE_RUN = {("sample", "False", "None"), ("episodes", "10", "None")}


def test_an_older_run_is_still_played_greedily_for_ten_episodes():
    run = RELEASE.parent / "format-1"
    assert toolkit.evaluate(run) == toolkit.evaluate(run, episodes=10, sample=False)
    assert toolkit.evaluate(run) != toolkit.evaluate(run, sample=True)


def assert_takes_the_same_calls(now, before):
    positional = [name for name, kind, _ in before if kind.startswith("POSITIONAL")]
    assert [name for name, *_ in now[: len(positional)]] == positional
    by_name = {name: rest for name, *rest in now}
    for name, kind, default in before:
        assert by_name[name][0] == kind
        # An object's repr may grow, and the changelog has the step for `frame_size`.
        assert (
            default is None
            or by_name[name][1] == default
            or re.match(r"<|\w+\(", default)
            or name == "frame_size"
            or (name, default, by_name[name][1]) in LEFT_TO_THE_RUN
        )
    for name in by_name.keys() - {name for name, *_ in before}:
        assert by_name[name][1] is not None or by_name[name][0].startswith("VAR"), f"{name} is required"


@pytest.mark.parametrize("name", NAMES)
def test_each_public_name_takes_what_it_took(name):
    members = surface.describe(surface.find(name))
    for member, before in NAMES[name].items():
        assert member in members
        if before and isinstance(before[0], list):
            assert_takes_the_same_calls(members[member], before)
        elif before:
            assert set(before) <= set(members[member])


@pytest.mark.parametrize("command", FLAGS)
def test_each_command_has_the_flags_that_it_had(command):
    name, *rest = command.split()
    if name == "resume":
        rest = [str(RELEASE.parent / rest[0])]
    now = surface.flags(name, *rest)
    if name in ("train", "resume"):  # the help leaves out a flag that has no effect in the recipe
        recipe = rest[0] if name == "train" else last_checkpoint(Path(rest[0]))["recipe"]
        now += [flag(prefix + own) for own in surface.hidden_settings(recipe) for prefix in ("", "no_")]
    assert not set(FLAGS[command]) - set(now)


@pytest.mark.parametrize("name", cases.STORED)
def test_a_stored_run_acts_alike_evaluates_and_resumes(name, cli, tmp_path):
    assert cases.behaviour(RELEASE / name) == pytest.approx(BEHAVIOUR[name], rel=1e-4, abs=1e-5)
    stored = json.loads((RELEASE / name / "summary.json").read_text())["evaluation"]
    scores = toolkit.evaluate(RELEASE / name, episodes=1, seed=1, trust_code=True)
    assert scores["returns"] == pytest.approx(stored["returns"], rel=1e-4)
    run = shutil.copytree(RELEASE / name, tmp_path / name)
    status, _, errors = cli(f"resume {name} --frames 120 --trust-code")
    assert status == 0, errors
    assert rows(run)[: len(rows(RELEASE / name))] == rows(RELEASE / name)
    assert last_checkpoint(run)["frames"] >= 120
    if name in cases.REPEATABLE and "new episodes" not in errors:
        assert_as_recorded(last_checkpoint(run)["model_state_dict"], f"resumed {name}")
