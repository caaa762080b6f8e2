"""Scoring groups of runs against each other."""

import itertools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.errors import InputError, printable, suggest
from toolkit.experiments.comparing.estimates import Estimate, chance_of_beating, curve, interquartile_mean
from toolkit.experiments.comparing.figures import Line, draw_comparison
from toolkit.experiments.comparing.report import report_page
from toolkit.experiments.comparing.runs import StoredRun, find_runs, grouped, repeats_a_seed
from toolkit.experiments.outputs import output_draft
from toolkit.experiments.tables import aligned, as_csv
from toolkit.files import user_path
from toolkit.store.folder import RunFolder

_ENOUGH_SEEDS = 5
_AXES = ("frames", "wall_s")


@dataclass(frozen=True)
class Comparison:
    """What `compare` found, as plain data. `toolkit compare --json` prints these fields.

    Attributes:
        groups: For each group, its `label`, `env`, `runs`, `scores`, their `iqm` with `ci_low` and
            `ci_high`, the median `frames` and `wall_s`, and in `figures` the mean of each of the env's own.
        pairs: For each two groups on one env, the `probability` that a run of `first` beats a run of
            `second`, with `ci_low` and `ci_high`.
        warnings: What was skipped, and what the figures cannot support.
    """

    groups: list[dict[str, Any]]
    pairs: list[dict[str, Any]]
    warnings: list[str]

    def __str__(self) -> str:
        parts = [aligned(table) for table in _tables(self).values()]
        return "\n\n".join(
            [
                *parts,
                *(["\n".join(f"warning: {printable(w)}" for w in self.warnings)] if self.warnings else []),
            ]
        )


def compare(
    *folders: str | Path, out: str | Path | None = None, metric: str = "episode_return"
) -> Comparison:
    """Group the runs under `folders` by the settings that differ, and score each group.

    A run's score is its final evaluation. With `out`, curves of `metric`, CSV files and `report.html` are
    written to that folder. No run is changed.
    """
    warnings: list[str] = []
    groups = grouped(find_runs(folders, warnings))
    described = [_describe(label, runs, warnings) for label, runs in groups.items()]
    if few := [group for group in described if len(group["scores"]) < _ENOUGH_SEEDS]:
        which = few[0]["label"] if len(few) == 1 else f"{len(few)} of the {len(described)} groups"
        warnings.append(
            f"There are too few seeds in {which}. With under {_ENOUGH_SEEDS} the intervals are too narrow, "
            "and the order may be chance."
        )
    comparison = Comparison(described, _pairs(described), warnings)
    if out is not None:
        _write(comparison, groups, user_path(out), metric)
    return comparison


def _describe(label: str, runs: list[StoredRun], warnings: list[str]) -> dict[str, Any]:
    counted = [run for run in runs if run.is_finished] or runs
    if unfinished := [str(run.path) for run in runs if not run.is_finished]:
        treatment = "left out of its score" if counted is not runs else "scored by their last evaluation"
        warnings.append(f"Unfinished runs of {label} are {treatment}: {', '.join(unfinished)}.")
    if repeats_a_seed(runs):
        warnings.append(f"{label} has several runs of one seed, which are not independent.")
    scores = [run.score for run in counted if run.score is not None]
    names = dict.fromkeys(name for run in counted for name in run.figures)
    iqm, low, high = interquartile_mean(scores) if scores else (None, None, None)
    return {
        "label": label,
        "env": str(runs[0].settings["env"]),
        "runs": [str(run.path) for run in runs],
        "scores": scores,
        "iqm": iqm,
        "ci_low": low,
        "ci_high": high,
        **{axis: statistics.median(run.rows[-1][axis] for run in counted) for axis in _AXES},
        "figures": {
            n: statistics.fmean(run.figures[n] for run in counted if n in run.figures) for n in names
        },
    }


def _pairs(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    ranked = sorted((group for group in groups if group["scores"]), key=lambda group: -group["iqm"])
    pairs = []
    for first, second in itertools.combinations(ranked, 2):
        if first["env"] == second["env"]:
            chance, low, high = chance_of_beating(first["scores"], second["scores"])
            names = {"first": first["label"], "second": second["label"]}
            pairs.append(names | {"probability": chance, "ci_low": low, "ci_high": high})
    return pairs


def _tables(comparison: Comparison) -> dict[str, list[list[str]]]:
    def interval(entry: dict[str, Any], form: str) -> str:
        return "" if entry["ci_low"] is None else f"{entry['ci_low']:{form}} to {entry['ci_high']:{form}}"

    scores = [["Group", "Runs", "IQM", "95% interval", "Frames", "Seconds"]]
    for group in comparison.groups:
        scored, total = len(group["scores"]), len(group["runs"])
        iqm = "" if group["iqm"] is None else f"{group['iqm']:.5g}"
        runs = str(total) if scored == total else f"{scored} of {total}"
        spent = [f"{group[axis]:,.0f}" for axis in _AXES]
        scores.append([group["label"], runs, iqm, interval(group, ".5g"), *spent])
    # Every pair would be hundreds of lines for a large grid. Pairs are in order of rank.
    pairs = comparison.pairs
    if len(pairs) > 10:
        beaten = {pair["second"] for pair in pairs}
        pairs = [pair for pair in pairs if pair["first"] not in beaten]
    chances = [[p["first"], p["second"], f"{p['probability']:.2f}", interval(p, ".2f")] for p in pairs]
    header = ["A run of", "beats one of", "Probability", "95% interval"]
    names = list(dict.fromkeys(name for group in comparison.groups for name in group["figures"]))
    own = [
        [group["label"], *(f"{group['figures'][n]:.5g}" if n in group["figures"] else "" for n in names)]
        for group in comparison.groups
    ]
    figures = {"The env's own figures": [["Group", *names], *own]} if names else {}
    return {"Final scores": scores} | figures | ({"Which is better": [header, *chances]} if chances else {})


def _write(comparison: Comparison, groups: dict[str, list[StoredRun]], out: Path, metric: str) -> None:
    everyone = [(label, run) for label, runs in groups.items() for run in runs]
    known = {name for _, run in everyone for row in run.rows for name in row}
    if metric not in known and metric != "episode_return":
        raise InputError(f"No run has the metric {metric!r}.{suggest(metric, known)} Check --metric.")
    if RunFolder(out).holds_run() or RunFolder(out).metrics.exists():
        raise InputError(f"{out} holds a run, whose files would be replaced. Choose another --out.")
    lines = [
        Line(label, str(runs[0].settings["env"]), axis, curve([run.rows for run in runs], axis, metric))
        for label, runs in groups.items()
        for axis in _AXES
    ]
    columns = ["label", "env", "iqm", "ci_low", "ci_high", *_AXES]
    runs_table = [["group", "run", "seed", "status", "score", *_AXES]] + [
        [label, str(run.path), run.settings["seed"], run.status, run.score, *(run.rows[-1][a] for a in _AXES)]
        for label, run in everyone
    ]
    tables: dict[str, list[Any]] = {
        "figures": [["group", "run", "figure", "value"]]
        + [[label, str(run.path), *pair] for label, run in everyone for pair in run.figures.items()],
        "scores": [
            [*columns, "runs"],
            *([*map(g.get, columns), len(g["scores"])] for g in comparison.groups),
        ],
        "runs": runs_table,
        "curves": [["group", "axis", "x", *Estimate._fields, "runs"]]
        + [[line.label, line.axis, p.x, *p.estimate, p.runs] for line in lines for p in line.points],
    }
    files = {f"{name}.csv": as_csv(table).encode(errors="backslashreplace") for name, table in tables.items()}
    pictures = draw_comparison(lines, metric)
    files |= {f"curves.{kind}": pictures[kind] for kind in ("png", "pdf")}
    listed = [
        ["" if cell is None else f"{cell:.7g}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in runs_table
    ]
    listed[0] = ["Group", "Run", "Seed", "Status", "Score", "Frames", "Seconds"]
    files["report.html"] = report_page(
        _tables(comparison), pictures["svg"], listed, comparison.warnings
    ).encode(errors="backslashreplace")
    for name, content in files.items():
        with output_draft(out / name) as draft:
            draft.write_bytes(content)
