"""The files in `compare`'s `--out`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.errors import InputError
from toolkit.experiments.comparing import figures
from toolkit.experiments.comparing.estimates import Estimate, curve
from toolkit.experiments.comparing.figures import Line
from toolkit.experiments.comparing.grouping import Group, differing, flat, shown
from toolkit.experiments.comparing.report import report_page
from toolkit.experiments.comparing.results import (
    Comparison,
    method_of,
    methods_by_tasks,
    tables_of,
    with_interval,
)
from toolkit.experiments.comparing.runs import AXES
from toolkit.experiments.comparing.scoring import Scoring
from toolkit.experiments.comparing.study import Study
from toolkit.experiments.outputs import output_draft
from toolkit.experiments.tables import as_csv, as_latex, as_markdown
from toolkit.store.folder import RunFolder

Rows = list[list[Any]]
_RUN_COLUMNS = ["group", "run", "seed", "status", "score", *AXES]


def write_files(
    comparison: Comparison, groups: Sequence[Group], study: Study, scoring: Scoring, out: Path, metric: str
) -> None:
    if RunFolder(out).holds_run() or RunFolder(out).metrics.exists():
        raise InputError(f"{out} holds a run, whose files would be replaced. Choose another --out.")
    lines = [
        Line(
            group.label, group.method, group.task, axis, curve([run.rows for run in group.runs], axis, metric)
        )
        for group in groups
        for axis in AXES
    ]
    methods = list(dict.fromkeys(group.method for group in groups))
    pictures = {"curves": figures.draw_curves(lines, methods, metric)}
    tables = _of_groups(comparison, groups) | {"runs": _of_runs(groups, scoring), "curves": _points(lines)}
    if study.methods:
        paid = "eval_return" if metric == "eval_return" else "episode_return"  # only returns have the scales
        overall = [Line(m, m, "All tasks", a, study.curve(m, a, paid)) for m in study.methods for a in AXES]
        profiles = [Line(m, m, "All tasks", "score", points) for m, points in study.profiles().items()]
        pictures["aggregate"] = figures.draw_aggregate(comparison.aggregate, methods)
        pictures["profiles"] = figures.draw_profiles(profiles, comparison.improvements, methods)
        pictures["aggregate-curves"] = figures.draw_curves(overall, methods, f"normalised_{paid}")
        tables |= {"aggregate": _records(comparison.aggregate), "scales": _records(comparison.scales)}
        tables["scales"][0][0] = "env"  # so that --normalize-by takes it
        tables |= {"profiles": _points(profiles), "aggregate-curves": _points(overall)}
    header, rows = methods_by_tasks(comparison)
    tables["table"] = [header, *([name, *(cell and cell[0] for cell in row)] for name, row in rows.items())]
    texts = {f"{name}.csv": as_csv(table) for name, table in tables.items()}
    printed = _for_a_paper(header, rows)
    caption = ["A cell is the IQM over runs, with its 95% interval.", *method_of(comparison)]
    texts |= {"table.md": as_markdown(printed, caption), "table.tex": as_latex(printed, caption)}
    svgs = {name: own["svg"] for name, own in pictures.items()}
    listed = _listed(tables["runs"])
    texts["report.html"] = report_page(
        tables_of(comparison), method_of(comparison), svgs, listed, comparison.warnings
    )
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    files |= {f"{name}.{kind}": own[kind] for name, own in pictures.items() for kind in ("png", "pdf")}
    for name, content in files.items():
        with output_draft(out / name) as draft:
            draft.write_bytes(content)


def _of_groups(comparison: Comparison, groups: Sequence[Group]) -> dict[str, Rows]:
    columns = ["label", "env", "iqm", "ci_low", "ci_high", *AXES]
    scores = [[*map(g.get, columns), len(g["scores"]), g["task"], g["method"]] for g in comparison.groups]
    own = [[g.label, str(run.path), *pair] for g in groups for run in g.runs for pair in run.figures.items()]
    return {
        "scores": [[*columns, "runs", "task", "method"], *scores],
        "figures": [["group", "run", "figure", "value"], *own],
    }


def _of_runs(groups: Sequence[Group], scoring: Scoring) -> Rows:
    """With a column for each setting, and each piece of code, that differs among them."""
    everyone = [(group, run) for group in groups for run in group.runs]
    settings = [
        flat({k: v for k, v in run.settings.items() if k not in run.incidental} | {"code": run.code or {}})
        for _, run in everyone
    ]
    header, names = [*_RUN_COLUMNS, "recipe", "task", "method", "preset"], differing(settings)
    rows: Rows = [[*header, *(f"setting.{name}" if name in header else name for name in names)]]
    for (group, run), own in zip(everyone, settings, strict=True):
        row = [group.label, str(run.path), run.settings["seed"], run.status, scoring.of(run)]
        row += [*(run.rows[-1][axis] for axis in AXES), run.recipe, group.task, group.method, run.preset]
        rows.append(
            row + [shown(v) if isinstance(v, list | tuple | dict) else v for v in map(own.get, names)]
        )
    return rows


def _points(lines: Sequence[Line]) -> Rows:
    rows = [[line.label, line.axis, p.x, *p.estimate, p.runs] for line in lines for p in line.points]
    return [["group", "axis", "x", *Estimate._fields, "runs"], *rows]


def _records(records: Sequence[dict[str, Any]]) -> Rows:
    return [list(records[0]), *(list(record.values()) for record in records)]


def _for_a_paper(header: list[str], rows: dict[str, list[Any]]) -> list[list[str]]:
    """Each column has the decimals that give its largest number three digits."""
    columns = []
    for cells in zip(*rows.values(), strict=True):
        largest = max((abs(cell[0]) for cell in cells if cell), default=0) or 1
        form = f"z,.{max(0, 2 - math.floor(math.log10(largest)))}f"
        columns.append([with_interval(*cell, form) if cell else "" for cell in cells])  # type: ignore[call-arg]
    return [header, *map(list, zip(rows, *columns, strict=True))]


def _listed(runs: Rows) -> list[list[str]]:
    def text(cell: Any) -> str:
        return "" if cell is None else f"{cell:.7g}" if isinstance(cell, float) else str(cell)

    header = ["Group", "Run", "Seed", "Status", "Score", "Frames", "Seconds"]
    return [header, *(list(map(text, row[: len(header)])) for row in runs[1:])]
