"""What `compare` returns, and its tables for people."""

from dataclasses import dataclass
from typing import Any

from toolkit.errors import printable
from toolkit.experiments.comparing.runs import AXES
from toolkit.experiments.tables import aligned

Table = list[list[str]]
TITLES = {"iqm": "IQM", "mean": "Mean", "median": "Median", "optimality_gap": "Optimality gap"}


@dataclass(frozen=True)
class Comparison:
    """What `compare` found, as plain data. `toolkit compare --json` prints these fields.

    Attributes:
        groups: For each method on each task, its `label`, `env`, `task`, `method`, `preset`, `limits`,
            `runs`, `scores`, their `iqm` with `ci_low` and `ci_high`, the median `frames` and `wall_s`,
            and in `figures` the mean of each of the env's own.
        pairs: For two groups on one task, the `probability` that a run of `first` beats a run of `second`,
            with `ci_low` and `ci_high`.
        warnings: What was skipped, and what the figures cannot support.
        aggregate: For each `method`, the `iqm`, `mean`, `median` and `optimality_gap` of its normalised
            scores on all tasks, each with its interval, as `iqm_low` and `iqm_high`. The best is first.
        improvements: As `pairs`, for two methods on all tasks.
        scales: For each `task` in the aggregate, the `low` and `high` that count as 0 and 1, and where they
            came from, as `low_from` and `high_from`.
        score: What a run's score is, in words.
    """

    groups: list[dict[str, Any]]
    pairs: list[dict[str, Any]]
    warnings: list[str]
    aggregate: list[dict[str, Any]]
    improvements: list[dict[str, Any]]
    scales: list[dict[str, Any]]
    score: str

    def __str__(self) -> str:
        parts = [aligned(table) for table in tables_of(self).values()]
        notes = [*method_of(self), *(f"warning: {warning}" for warning in self.warnings)]
        return "\n\n".join([*parts, "\n".join(map(printable, notes))])


def method_of(comparison: Comparison) -> list[str]:
    """Sentences that say how the figures were made."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for own in comparison.scales:
        kinds.setdefault((own["low_from"], own["high_from"]), []).append(own["task"])
    sentences = [f"A run's score is {comparison.score}."]
    for (low, high), tasks in kinds.items():
        where = "each task" if len(kinds) == 1 else "; ".join(tasks)
        how = f"by {low}" if low == high else f"between {low}, as 0, and {high}, as 1"
        sentences.append(f"On {where}, scores are normalised {how}.")
    return sentences


def tables_of(comparison: Comparison) -> dict[str, Table]:
    groups = comparison.groups
    names = list(dict.fromkeys(name for group in groups for name in group["figures"]))
    own = [
        [g["label"], *(f"{g['figures'][n]:.5g}" if n in g["figures"] else "" for n in names)] for g in groups
    ]
    aggregate = [
        [row["method"], *(with_interval(row[n], row[f"{n}_low"], row[f"{n}_high"], ".2f") for n in TITLES)]
        for row in comparison.aggregate
    ]
    tables = {
        "Scores": _scores(groups),
        "The env's own figures": [["Group", *names], *own] if names else [],
        "Which is better": _chances(comparison.pairs, "A run of"),
        "Across tasks": [["Method", *TITLES.values()], *aggregate],
        "Which is better across tasks": _chances(comparison.improvements, "Across tasks, a run of"),
    }
    return {title: table for title, table in tables.items() if len(table) > 1}


def methods_by_tasks(comparison: Comparison) -> tuple[list[str], dict[str, list[Any]]]:
    """The column names, and for each method a row of (value, low, high), or None where it has no score."""
    tasks = list(dict.fromkeys(group["task"] for group in comparison.groups))
    cells = {
        (g["method"], g["task"]): (g["iqm"], g["ci_low"], g["ci_high"])
        for g in comparison.groups
        if g["scores"]
    }
    overall = {row["method"]: (row["iqm"], row["iqm_low"], row["iqm_high"]) for row in comparison.aggregate}
    methods = dict.fromkeys([*overall, *(group["method"] for group in comparison.groups)])
    rows = {
        method: [*(cells.get((method, task)) for task in tasks), *[overall.get(method)] * bool(overall)]
        for method in methods
    }
    return ["Method", *tasks, *["Normalised IQM"] * bool(overall)], rows


def with_interval(value: float, low: float | None, high: float | None, form: str) -> str:
    return f"{value:{form}}" if low is None else f"{value:{form}} ({low:{form}} to {high:{form}})"


def _interval(entry: dict[str, Any], form: str) -> str:
    return "" if entry["ci_low"] is None else f"{entry['ci_low']:{form}} to {entry['ci_high']:{form}}"


def _scores(groups: list[dict[str, Any]]) -> Table:
    """With the mean of each figure that any group has a limit on."""
    limited = {figure: text for group in groups for figure, text in group["limits"].items()}
    is_shared = {text for group in groups for text in group["limits"].values()} == set(limited.values())
    table = [
        [
            "Group",
            "Runs",
            "IQM",
            "95% interval",
            *(limited.values() if is_shared else limited),
            "Frames",
            "Seconds",
        ]
    ]
    for group in groups:
        scored, total = len(group["scores"]), len(group["runs"])
        iqm = "" if group["iqm"] is None else f"{group['iqm']:.5g}"
        runs = str(total) if scored == total else f"{scored} of {total}"
        costs = [f"{group['figures'][name]:.5g}" if name in group["figures"] else "" for name in limited]
        spent = [f"{group[axis]:,.0f}" for axis in AXES]
        table.append([group["label"], runs, iqm, _interval(group, ".5g"), *costs, *spent])
    return table


def _chances(pairs: list[dict[str, Any]], title: str) -> Table:
    # Every pair would be hundreds of lines for a large grid. Pairs are in order of rank.
    if len(pairs) > 10:
        beaten = {pair["second"] for pair in pairs}
        pairs = [pair for pair in pairs if pair["first"] not in beaten]
    rows = [[p["first"], p["second"], f"{p['probability']:.2f}", _interval(p, ".2f")] for p in pairs]
    return [[title, "beats one of", "Probability", "95% interval"], *rows]
