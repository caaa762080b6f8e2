"""`compare` over several tasks."""

import csv
import json

import numpy as np
import pytest

import toolkit
from tests.experiments.test_comparing import make_run
from toolkit.experiments.comparing import strata
from toolkit.experiments.tables import as_latex, as_markdown

FIRST, SECOND = [np.array([0, 0.5]), np.array([1, 2.5])], [np.array([0, 0.25]), np.array([2, 3.0])]
SCORES = {
    ("ppo", "A-v0"): (10, 15),
    ("ppo", "B-v0"): (-50, 25),
    ("sac", "A-v0"): (20, 20),
    ("sac", "B-v0"): (-100, 0),
}


def with_summary(path, **entries):
    file = path / "summary.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def begun(preset):
    return [{"frames": 0, "preset": preset, "code": {}}]


@pytest.fixture
def study(cli, tmp_path):
    for (recipe, env), scores in SCORES.items():
        for seed, score in enumerate(scores):
            run = tmp_path / f"runs/{recipe}/{env}/{seed}"
            make_run(run, score, seed, recipe=recipe, env=env, frames=40, lr=0.1 if env == "A-v0" else 0.2)
            with_summary(run, random_play={"return_mean": 10 if env == "A-v0" else -100})
    return tmp_path / "runs"


def test_statistics_by_hand():
    found = {name: strata.estimate(own, FIRST).value for name, own in strata.STATISTICS.items()}
    assert found == {"iqm": 0.75, "mean": 1, "median": 1, "optimality_gap": 0.375}
    assert strata.median([*FIRST, np.array([9.0])]) == 1.75
    assert [own.value for own in strata.profile(FIRST, [-1, 0, 0.5, 2, 2.5])] == [1, 0.75, 0.5, 0.25, 0]
    assert strata.improvement(FIRST, SECOND).value == (2.5 / 4 + 1 / 4) / 2
    # Each task keeps its two runs in every resample, so the ends are those of the lowest and the highest.
    assert strata.estimate(strata.mean, FIRST) == (1, 0.5, 1.5)
    assert strata.estimate(strata.mean, [FIRST[0], np.array([1.0])]) == (0.625, None, None)


def test_a_task_with_more_seeds_weighs_no_more():
    uneven = [np.zeros(6), np.ones(2)]
    assert [strata.interquartile_mean(uneven), strata.mean(uneven)] == pytest.approx([0.5, 0.5])


@pytest.mark.slow
def test_statistics_are_rliables(monkeypatch):
    # rliable needs an old arch, which cannot be imported beside pandas 3 otherwise.
    monkeypatch.setattr("pandas.util._decorators.deprecate_kwarg", lambda *_: lambda function: function)
    from rliable import library, metrics

    generator = np.random.default_rng(0)
    ours, theirs = generator.gamma(2, 0.4, (2, 7, 5)).round(1)  # runs by tasks, with ties

    def all_four(scores):
        kinds = ("iqm", "mean", "median", "optimality_gap")
        return np.array([getattr(metrics, f"aggregate_{kind}")(scores) for kind in kinds])

    def same(found, values, ends):
        value, *interval = np.array(found).T
        assert value == pytest.approx(np.ravel(values["it"]))
        assert np.ravel(interval) == pytest.approx(np.ravel(ends["it"]), abs=0.03)

    np.random.seed(0)
    found = [strata.estimate(own, list(ours.T)) for own in strata.STATISTICS.values()]
    same(found, *library.get_interval_estimates({"it": ours}, all_four, reps=3_000))
    levels = [0.2, 0.5, 1.0]
    same(strata.profile(list(ours.T), levels), *library.create_performance_profile({"it": ours}, levels))
    chances = library.get_interval_estimates(
        {"it": (ours, theirs)}, metrics.probability_of_improvement, reps=600
    )
    same([strata.improvement(list(ours.T), list(theirs.T))], *chances)


def test_scores_are_between_random_play_and_the_best_run(cli, study, tmp_path):
    result = json.loads(cli("compare runs --json")[1])
    # ppo has 0 and 0.5, and 0.4 and 1. sac has 1 and 1, and 0 and 0.8.
    assert [(row["method"], row["iqm"]) for row in result["aggregate"]] == [("sac", 0.9), ("ppo", 0.45)]
    assert [(row["first"], row["probability"]) for row in result["improvements"]] == [("sac", 0.625)]
    assert "normalised between random play, as 0, and the best run, as 1" in cli("compare runs --out none")[1]

    def table(name):
        return list(csv.reader((tmp_path / "comparison" / name).read_text().splitlines()))

    assert table("table.csv") == [
        ["Method", "A-v0", "B-v0", "Normalised IQM"],
        ["sac", "20.0", "-50.0", "0.9"],
        ["ppo", "12.5", "-12.5", "0.45"],
    ]
    assert r"ppo & 12.5 (10.0 to 15.0) & $-$12.5 (" in (tmp_path / "comparison/table.tex").read_text()
    assert "| sac | 20.0 (20.0 to 20.0) |" in (tmp_path / "comparison/table.md").read_text()
    first = dict(zip(*table("runs.csv")[:2], strict=True))
    assert (first["recipe"], first["task"], first["lr"], "seed" in first) == ("ppo", "A-v0", "0.1", True)
    assert {(row[0], row[1], row[3]) for row in table("aggregate-curves.csv")[1:]} == {
        (method, axis, iqm)
        for method, iqm in (("sac", "0.9"), ("ppo", "0.45"))
        for axis in ("frames", "wall_s")
    }
    assert toolkit.compare(study, normalize_by="comparison/scales.csv").aggregate == result["aggregate"]
    figures = {file.stem for file in (tmp_path / "comparison").glob("*.pdf")}
    assert figures == {"curves", "aggregate", "profiles", "aggregate-curves"}


@pytest.mark.parametrize(
    "text",
    [
        "env,low,high\nA-v0,0,20\nB-v0,-100,100\nC-v0,0,1\n",
        "\ufeffRanges\r\n\r\nHigh;Env;Low;Source\r\n20,0;a-v0;0;a paper\r\n100;B-v0 ;-100;ours\r\n;;;\r\n",
        "env\tlow\thigh\nA-v0\t0\t2e1\nB-v0\t\u2212100\t100\n",
    ],
)
def test_a_users_ranges_as_they_are_saved(study, tmp_path, text):
    (tmp_path / "ranges.csv").write_text(text, "utf-8")
    result = toolkit.compare(study, normalize_by="ranges.csv")
    assert [(row["method"], row["iqm"]) for row in result.aggregate] == [("sac", 0.75), ("ppo", 0.5625)]
    assert "normalised by ranges.csv" in str(result)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env,low,high\nA-v0,0,20\nB-v1,0,1\n", "no row for B-v0. Did you mean B-v1?"),
        ("env,low,high\nA-v0,20,0\n", "line 2: high must be a number above low"),
        ("env,low,high\nA-v0,0,1\nA-v0,0,2\n", "line 3: A-v0 has a row already"),
        ("env,low,high\nA-v0,n/a,1\nB-v0,0,1\n", "low and high must be numbers in the row A-v0, n/a, 1"),
        ("env,low,high\n,0,1\n", "line 2: env is empty"),
        ("env,min,max\nA-v0,0,1\n", "no column 'low'"),
        pytest.param("x" * 2**21, "larger than the 1 MiB", id="large"),
    ],
)
def test_ranges_that_cannot_be_used_are_refused(cli, study, tmp_path, text, message):
    (tmp_path / "ranges.csv").write_text(text)
    status, _, errors = cli("compare runs --normalize-by ranges.csv")
    assert (status, message in errors, (tmp_path / "comparison").exists()) == (2, True, False), errors


def test_what_cannot_be_aggregated_is_named(study):
    make_run(study / "dqn", 30, 1, recipe="dqn", env="A-v0", frames=4_000)
    with_summary(study / "dqn", starts=begun("none"))
    for run in study.glob("ppo/A-v0/*"):
        with_summary(run, starts=begun("tuned"))
    for run in study.glob("*/B-v0/*"):
        with_summary(run, random_play=None)
    result = toolkit.compare(study)
    assert {row["method"] for row in result.aggregate} == {"ppo", "sac"}
    assert "On A-v0, ppo (tuned) had a preset, and dqn had none." in result.warnings
    assert "On A-v0, budgets range from 40 to 4,000 frames." in result.warnings
    assert "dqn is left out of the aggregate, because it has no score on B-v0." in result.warnings
    assert "On B-v0, scores are normalised between the worst run" in str(result)


def test_a_method_is_one_though_its_presets_differ(tmp_path):
    for env, lr in (("A-v0", 0.1), ("B-v0", 0.2)):
        for name, preset, own in (("tuned", env, lr), ("plain", "none", 0.5), ("fixed", "none", 0.9)):
            make_run(tmp_path / env / name, own, 1, env=env, lr=own, gamma=own if name == "tuned" else 0.9)
            with_summary(tmp_path / env / name, starts=begun(preset))
    assert [row["method"] for row in toolkit.compare(tmp_path).aggregate] == [
        "ppo, preset=none, lr=0.9",
        "ppo, preset=none, lr=0.5",
        "ppo, preset=by task, lr=by task",
    ]


def test_a_task_is_what_the_evaluation_plays(tmp_path):
    for gravity in (2, 9):
        make_run(tmp_path / f"apart/{gravity}", gravity, 1, env_kwargs={"g": gravity})
        make_run(
            tmp_path / f"rivals/{gravity}", gravity, 1, env_kwargs={"g": gravity}, eval_env_kwargs={"g": 5}
        )
    assert [len(toolkit.compare(tmp_path / name).pairs) for name in ("apart", "rivals")] == [0, 1]


@pytest.mark.parametrize(("rule", "expected"), [("last", 9), ("Last2", 7), ("last9", 5), ("area", 70 / 30)])
def test_a_runs_score(tmp_path, rule, expected):
    make_run(tmp_path / "run", 9, 1)
    points = [(10, 1, 2), (20, 5, 0), (40, 9, 6)]
    lines = [
        json.dumps({"frames": f, "wall_s": 1, "eval_return": e, "episode_return": t}) for f, e, t in points
    ]
    (tmp_path / "run/metrics.jsonl").write_text("\n".join(lines))
    result = toolkit.compare(tmp_path, score=rule)
    assert result.groups[0]["scores"] == [expected]
    assert any("more evaluations" in warning for warning in result.warnings) == (rule == "last9")


def test_a_run_that_had_its_time_counts_unless_another_seed_had_far_more(tmp_path):
    for name, batches in (("equal", 4), ("longer", 40)):
        make_run(tmp_path / name / "1", 1, 1, batches=batches)
        make_run(tmp_path / name / "2", 2, 2)
        with_summary(tmp_path / name / "2", status="stopped", time_budget=4)
    assert [toolkit.compare(tmp_path / name).groups[0]["scores"] for name in ("equal", "longer")] == [
        [1, 2],
        [1],
    ]


def test_pairs_grow_as_the_groups_do(tmp_path):
    for number in range(40):
        make_run(tmp_path / str(number), number, 1, lr=number)
    assert [pair["first"] for pair in toolkit.compare(tmp_path).pairs] == ["lr=39"] * 39


def test_users_text_stays_text_in_a_papers_tables():
    rows = [["Method", r"\input{x}&50%"], ["[a](b)|<i>_$\n", "-1"]]
    assert as_latex(rows, []).splitlines()[3:6] == [
        r"Method & \textbackslash{}input\{x\}\&50\% \\",
        r"\midrule",
        r"{[}a{]}(b)\textbar{}\textless{}i\textgreater{}\_\$\textbackslash{}n & $-$1 \\",
    ]
    assert as_markdown(rows, []).splitlines()[2] == "| &#91;a&#93;(b)&#124;&#60;i&#62;\\_&#36;&#92;n | -1 |"
