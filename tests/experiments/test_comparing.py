import csv
import json

import pytest
import tomli_w

import toolkit
from tests.helpers import contents
from toolkit.experiments.comparing.estimates import chance_of_beating, curve, interquartile_mean


def make_run(path, score, seed, batches=4, status="finished", recipe="ppo", **settings):
    path.mkdir(parents=True)
    (path / "config.toml").write_text(
        tomli_w.dumps({"env": "Task-v0", "seed": seed, "collector": "async"} | settings)
    )
    rows = [
        {"frames": 10 * n, "wall_s": n, "episode_return": score, "eval_return": -1}
        for n in range(1, batches + 1)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"frames": 9')
    evaluation = {"return_mean": score} if status == "finished" else None
    (path / "summary.json").write_text(
        json.dumps({"status": status, "recipe": recipe, "evaluation": evaluation})
    )


def test_estimates_by_hand():
    assert interquartile_mean([100, 1, 2, 3, 4, 5, 6, -100]).value == 3.5
    assert interquartile_mean([0, 1]) == (0.5, 0, 1)
    assert interquartile_mean([7]) == (7, None, None)
    assert chance_of_beating([1, 3], [0, 1, 5]).value == pytest.approx(3.5 / 6)
    assert chance_of_beating([5, 6], [1, 2]) == (1, 1, 1)
    assert chance_of_beating([1, 3], [2, 2]) == (0.5, 0, 1)


def test_a_curve_extends_no_run():
    runs = [[{"x": x, "y": level} for x in range(1, end + 1)] for level, end in ((0, 2), (4, 4))]
    points = [(point.x, point.estimate.value, point.runs) for point in curve(runs, "x", "y")]
    assert points == [(1, 2, 2), (2, 2, 2), (3, 4, 1), (4, 4, 1)]


def test_groups_scores_and_files(cli, tmp_path):
    for seed in range(5):
        make_run(tmp_path / f"runs/a{seed}", 10 + seed, seed, lr=0.1, gamma=0.9, workers=seed + 1)
    for seed in range(2):
        make_run(tmp_path / f"runs/deep/b{seed}", 10 * seed, seed, lr=0.02, gamma=0.9)
    make_run(tmp_path / "runs/stopped", 99, 2, batches=1, status="interrupted", lr=0.02, gamma=0.9)
    for file in ("config.toml", "summary.json", "metrics.jsonl"):
        make_run(tmp_path / f"runs/bad {file}", 99, 9)
        (tmp_path / f"runs/bad {file}" / file).write_bytes(b"\xff[")
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path / "runs")
    status, output, _ = cli("compare runs empty runs/a0 --json")
    result = json.loads(output)
    assert status == 0
    assert [(g["label"], len(g["runs"]), g["scores"], g["iqm"]) for g in result["groups"]] == [
        ("lr=0.02", 3, [0, 10], 5),
        ("lr=0.1", 5, [10, 11, 12, 13, 14], 12),
    ]
    assert [(p["first"], p["probability"]) for p in result["pairs"]] == [("lr=0.1", 0.95)]
    expected = ["empty holds no run", "bad config.toml is skipped", "bad metrics.jsonl is skipped"]
    expected += [
        "bad summary.json is skipped",
        "left out of its score: runs/stopped",
        "too few seeds in lr=0.02",
    ]
    assert all(part in warning for part, warning in zip(expected, result["warnings"], strict=True))
    assert contents(tmp_path / "runs") == before
    files = {file.name: file.read_bytes() for file in (tmp_path / "comparison").iterdir()}
    assert (files["curves.png"][1:4], files["curves.pdf"][1:4]) == (b"PNG", b"PDF")
    assert [row["iqm"] for row in csv.DictReader(files["scores.csv"].decode().splitlines())] == [
        "5.0",
        "12.0",
    ]
    assert b"http" not in files["report.html"].replace(b"http-equiv", b"")


def test_what_parts_groups(tmp_path):
    make_run(tmp_path / "a", 1, 1, workers=1)
    make_run(tmp_path / "b", 2, 1, workers=2)
    make_run(tmp_path / "c", 3, 1, recipe="a2c", status="running", lr=5.0)
    make_run(tmp_path / "d", 4, 1, env="Other-v0")
    result = toolkit.compare(tmp_path)
    assert {group["label"]: group["iqm"] for group in result.groups} == {
        "Task-v0, ppo, workers=1": 1,
        "Task-v0, ppo, workers=2": 2,
        "Task-v0, a2c": -1,
        "Other-v0, ppo": 4,
    }
    assert len(result.pairs) == 3


def test_users_text_stays_text(tmp_path):
    names = ["=1+1 <script>alert(1)</script> $\\nope{$", "\x1b[2Jb"]
    for index, name in enumerate(names):
        make_run(tmp_path / f"runs/{index}", index, 1, env=name)
    result = toolkit.compare(tmp_path / "runs", out=tmp_path / "out")
    assert "\x1b" not in str(result)
    assert "<script>" not in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "out/scores.csv").read_text().splitlines()[1].startswith("'=1+1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing is not a folder"),
        ("empty", "empty holds no run"),
        ("run --out run", "holds a run"),
        ("run --metric eval_retrun", "Did you mean eval_return?"),
    ],
)
def test_refusals(cli, tmp_path, arguments, message):
    make_run(tmp_path / "run", 1, 1)
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path)
    status, _, errors = cli(f"compare {arguments}")
    assert (status, message in errors, contents(tmp_path)) == (2, True, before)


def test_every_recipe_can_be_compared(run_of_each_recipe):
    [group] = toolkit.compare(run_of_each_recipe).groups
    assert group["scores"] == [
        json.loads((run_of_each_recipe / "summary.json").read_text())["evaluation"]["return_mean"]
    ]
