"""Scoring groups of runs against each other."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.errors import InputError, suggest
from toolkit.experiments.comparing.estimates import chance_of_beating, interquartile_mean
from toolkit.experiments.comparing.grouping import Group, grouped, repeats_a_seed
from toolkit.experiments.comparing.results import Comparison
from toolkit.experiments.comparing.runs import AXES, StoredRun, find_runs
from toolkit.experiments.comparing.scales import Scale, scale_from_runs, scales_from_file
from toolkit.experiments.comparing.scoring import Scoring
from toolkit.experiments.comparing.study import Scored, Study, pairs_of
from toolkit.experiments.comparing.writing import write_files
from toolkit.files import user_path

_ENOUGH_SEEDS, _ALIKE = 5, 1.25


def compare(
    *folders: str | Path,
    out: str | Path | None = None,
    metric: str = "episode_return",
    score: str = "last",
    normalize_by: str | Path | None = None,
) -> Comparison:
    """Group the runs under `folders` by task and method, and score each group. No run is changed.

    Args:
        out: A folder for the figures, the tables and `report.html`.
        metric: What the curves show.
        score: A run's score is its `last` evaluation, the mean of the `last5` or any other count, or the
            `area` under its curve of `metric`, as a mean height.
        normalize_by: A CSV file with each `env`'s `low` and `high`. By default those are the scores of
            random play and of the best run.
    """
    warnings: list[str] = []
    runs = find_runs(folders, warnings)
    known = {name for run in runs for row in run.rows for name in row}
    if metric not in known and metric != "episode_return":
        raise InputError(f"No run has the metric {metric!r}.{suggest(metric, known)} Check --metric.")
    scoring = Scoring(score, metric, "wall_s" if all(run.time_budget for run in runs) else "frames")
    groups, described = grouped(runs), []
    scored: dict[str, dict[str, dict[StoredRun, float]]] = defaultdict(dict)
    for group in groups:
        counted = _counted(group, warnings)
        scores = {run: own for run in counted if (own := scoring.of(run)) is not None}
        described.append(_describe(group, counted, list(scores.values())))
        for limit in group.runs[0].limits:
            if broken := sum(not limit.is_kept(run.last_evaluation) for run in counted):
                warnings.append(f"{group.label} breaks {limit} in {broken} of its {len(counted)} runs.")
        if scores:
            scored[group.method][group.task] = scores
    by_task = defaultdict(list)
    for entry in described:
        by_task[entry["task"]].append(entry)
    _warn_of_unlike_terms(by_task, groups, warnings)
    _warn_of_too_few(described, [run for run in runs if scoring.lacks_evaluations(run)], warnings)
    scales = _scales(groups, scored, scoring, normalize_by) if len(by_task) > 1 or normalize_by else {}
    study = Study(scored, scales, warnings)
    aggregate = study.aggregate()
    comparison = Comparison(
        described,
        [pair for rivals in by_task.values() for pair in _pairs(rivals)],
        warnings,
        aggregate,
        study.improvements([row["method"] for row in aggregate]),
        [{"task": task, **scales[task]._asdict()} for task in study.tasks],
        str(scoring),
    )
    if out is not None:
        write_files(comparison, groups, study, scoring, user_path(out), metric)
    return comparison


def _counted(group: Group, warnings: list[str]) -> list[StoredRun]:
    """A run that the time limit stopped has had its share, unless another seed was given far longer."""
    longest = max(
        (run.rows[-1]["wall_s"] for run in group.runs if run.is_finished or run.time_budget), default=0
    )
    whole = [
        run
        for run in group.runs
        if run.is_finished
        or (run.time_budget and _ALIKE * max(run.time_budget, run.rows[-1]["wall_s"]) >= longest)
    ]
    if unfinished := [str(run.path) for run in group.runs if run not in whole]:
        treatment = "left out of its score" if whole else "scored as far as they got"
        warnings.append(f"Unfinished runs of {group.label} are {treatment}: {', '.join(unfinished)}.")
    if repeats_a_seed(group.runs):
        warnings.append(f"{group.label} has several runs of one seed, which are not independent.")
    return whole or group.runs


def _describe(group: Group, counted: list[StoredRun], scores: list[float]) -> dict[str, Any]:
    names = dict.fromkeys(name for run in counted for name in run.figures)
    iqm, low, high = interquartile_mean(scores) if scores else (None, None, None)
    return {
        "label": group.label,
        "env": counted[0].env,
        "task": group.task,
        "method": group.method,
        "preset": counted[0].preset,
        "limits": {limit.figure: str(limit) for limit in counted[0].limits},
        "runs": [str(run.path) for run in group.runs],
        "scores": scores,
        "iqm": iqm,
        "ci_low": low,
        "ci_high": high,
        **{axis: statistics.median(run.rows[-1][axis] for run in counted) for axis in AXES},
        "figures": {
            n: statistics.fmean(run.figures[n] for run in counted if n in run.figures) for n in names
        },
    }


def _pairs(rivals: list[dict[str, Any]]) -> list[dict[str, Any]]:
    ranked = sorted((group for group in rivals if group["scores"]), key=lambda group: -group["iqm"])
    pairs = []
    for first, second in pairs_of(ranked):
        chance, low, high = chance_of_beating(first["scores"], second["scores"])
        names = {"first": first["label"], "second": second["label"]}
        pairs.append(names | {"probability": chance, "ci_low": low, "ci_high": high})
    return pairs


def _scales(
    groups: Sequence[Group], scored: Scored, scoring: Scoring, file: str | Path | None
) -> dict[str, Scale]:
    by_task: dict[str, dict[StoredRun, float]] = {}
    for group in groups:
        if scores := scored.get(group.method, {}).get(group.task):
            by_task.setdefault(group.task, {}).update(scores)
    if file:
        return scales_from_file(file, {task: next(iter(runs)).env for task, runs in by_task.items()})
    return {
        task: scale_from_runs(list(own), list(own.values()), scoring.is_a_return)
        for task, own in by_task.items()
    }


def _warn_of_unlike_terms(
    by_task: Mapping[str, list[dict[str, Any]]], groups: Sequence[Group], warnings: list[str]
) -> None:
    timed = {group.task for group in groups if any(run.time_budget for run in group.runs)}
    budgets = defaultdict(set)
    for group in groups:
        budgets[group.task].add(group.runs[0].settings["frames"])
    for task, rivals in by_task.items():
        tuned = [
            f"{own['method']} ({own['preset']})" for own in rivals if own["preset"] not in (None, "none")
        ]
        plain = [own["method"] for own in rivals if own["preset"] == "none"]
        if tuned and plain:
            warnings.append(f"On {task}, {_some(tuned)} had a preset, and {_some(plain)} had none.")
        is_labelled = any("frames=" in own["label"] for own in rivals)
        if max(budgets[task]) > _ALIKE * min(budgets[task]) and task not in timed and not is_labelled:
            warnings.append(
                f"On {task}, budgets range from {min(budgets[task]):,} to {max(budgets[task]):,} frames."
            )


def _warn_of_too_few(groups: list[dict[str, Any]], short: list[StoredRun], warnings: list[str]) -> None:
    if short:
        warnings.append(
            f"--score names more evaluations than there are in {_some([str(run.path) for run in short])}, "
            "so all of them count. Lower --eval-every in training."
        )
    if few := [group for group in groups if len(group["scores"]) < _ENOUGH_SEEDS]:
        which = few[0]["label"] if len(few) == 1 else f"{len(few)} of the {len(groups)} groups"
        warnings.append(
            f"There are too few seeds in {which}. With under {_ENOUGH_SEEDS} the intervals are too narrow, "
            "and the order may be chance."
        )


def _some(names: Sequence[str]) -> str:
    return "; ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
