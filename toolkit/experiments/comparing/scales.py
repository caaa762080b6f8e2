"""What counts as 0 and as 1 on each task."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.envs.tasks.columns import Columns, folded
from toolkit.envs.tasks.csv_cells import NUMBER
from toolkit.errors import InputError, suggest
from toolkit.experiments.comparing.runs import StoredRun
from toolkit.files import user_path

_MOST_BYTES = 1 << 20


class Scale(NamedTuple):
    low: float
    high: float
    low_from: str
    high_from: str

    def of(self, scores: Sequence[float] | np.ndarray) -> np.ndarray:
        return (np.asarray(scores, float) - self.low) / (self.high - self.low)


def scale_from_runs(runs: Sequence[StoredRun], scores: Sequence[float], is_a_return: bool) -> Scale:
    random = [run.random_return for run in runs if run.random_return is not None]
    if random and is_a_return:
        return Scale(statistics.fmean(random), max(scores), "random play", "the best run")
    return Scale(min(scores), max(scores), "the worst run", "the best run")


def scales_from_file(file: str | Path, envs: Mapping[str, str]) -> dict[str, Scale]:
    """`envs` has each task's env. A row may name either, and the task's own row wins."""
    rows = _rows(user_path(file))
    scales = {}
    for task, env in envs.items():
        if (found := rows.get(_folded(task)) or rows.get(_folded(env))) is None:
            hint = suggest(task, (name for name, _ in rows.values()))
            raise InputError(f"{file} has no row for {task}.{hint} Add one, with its low and high.")
        scales[task] = found[1]
    return scales


def _rows(path: Path) -> dict[str, tuple[str, Scale]]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. --normalize-by takes a CSV with env, low and high.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"{path} is larger than the 1 MiB that --normalize-by takes. Keep a row for each env."
        )
    try:
        columns = Columns(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if "env" not in map(folded, columns.names) and any(map(NUMBER.fullmatch, columns.names)):
        raise InputError(f"{path}: low and high must be numbers in the row {', '.join(columns.names)}.")
    env, low, high = map(columns.find, ("env", "low", "high"))
    rows: dict[str, tuple[str, Scale]] = {}
    for line, name, ends in zip(columns.lines, columns.text(env), columns.table([low, high]), strict=True):
        scale = Scale(float(ends[0]), float(ends[1]), path.name, path.name)
        if not name:
            raise InputError(f"{path}, line {line}: env is empty. Fill it in, or remove the row.")
        if not (np.isfinite(ends).all() and scale.low < scale.high):
            raise InputError(f"{path}, line {line}: high must be a number above low, for {name}.")
        if rows.setdefault(_folded(name), (name, scale))[1] != scale:
            raise InputError(f"{path}, line {line}: {name} has a row already, with other numbers. Keep one.")
    return rows


def _folded(name: str) -> str:
    return re.sub(r"[\s,]+", " ", name.strip().casefold())
