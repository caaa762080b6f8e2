"""Reading the Series task's data from arrays, files and folders."""

import csv
import functools
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.config.literals import split_values
from toolkit.envs.tasks.columns import SUFFIXES, Columns
from toolkit.envs.tasks.time_order import time_step
from toolkit.errors import InputError, warn_once
from toolkit.files import user_path

_FEATURES, _ACTIONS, _CUE_LAG, _GENERATED_ROWS = 65, 3, 3, 200_000
_ARRAYS, _MOST_BYTES, _MOST_TEXT = (".npy", ".npz"), 16 << 30, 1 << 29
Choice = tuple[tuple[str, ...], tuple[str, ...]]  # the names of the feature and the reward columns
Data = np.ndarray | str | os.PathLike
Recording = tuple[np.ndarray, np.ndarray | None]


class Read(NamedTuple):
    rows: np.ndarray
    rewards: np.ndarray | None = None
    names: tuple[str, ...] = ()  # of any columns
    time_step: int | None = None  # -1 if the rows have been turned round, and None if they have no dates


def read_recordings(data: Data | None, rewards: Data | None, columns: Choice) -> dict[str, Recording]:
    if data is None:
        rows, table = _generated()
        return {
            "the generated data": (rows, table if rewards is None else _read(rewards, "rewards", columns)[0])
        }
    data, rewards = (user_path(x) if isinstance(x, str | os.PathLike) else x for x in (data, rewards))
    sources: dict[str, tuple[Any, Any]] = {str(data) if isinstance(data, Path) else "data": (data, rewards)}
    if isinstance(data, Path) and data.is_dir():
        found = _files_in(data)
        # A folder of arrays may well have notes or an index beside them.
        files = [x for x in found if x.suffix.lower() in _ARRAYS] or [
            x for x in found if x.suffix.lower() in SUFFIXES
        ]
        if not files or not isinstance(rewards, Path | None):
            raise InputError(
                f"{data} must hold .npy, .npz, .csv or .parquet files, and rewards can only be a like folder."
            )
        if others := [file.name for file in found if file not in files]:
            warn_once(f"these in {data} are not read: {some_of(others)}")
        sources = {str(file): (file, rewards / file.relative_to(data) if rewards else None) for file in files}
    recordings, layouts = {}, {}
    for name, (source, table_source) in sources.items():
        own = _read(source, "features", columns if table_source is None else (columns[0], ()))
        paid = None if table_source is None else _read(table_source, "rewards", columns)
        if paid and {own.time_step, paid.time_step} == {-1, None}:
            raise InputError(
                f"Of {name} and its rewards, one has the newest row first and the other has no dates. "
                "Put the oldest first in both."
            )
        recordings[name], layouts[own.names] = (own.rows, paid.rows if paid else own.rewards), name
    if len(layouts) > 1:
        raise InputError(
            f"{' and '.join(list(layouts.values())[:2])} have other columns, or another order. Name them "
            "with feature_columns and reward_columns."
        )
    return recordings


def _files_in(folder: Path) -> list[Path]:
    """With those of a partitioned dataset, whose folders are named like year=2024."""
    found = [file for file in sorted(folder.iterdir()) if file.name[0] != "." and file.name != "_SUCCESS"]
    return [
        own for file in found for own in (_files_in(file) if file.is_dir() and "=" in file.name else [file])
    ]


def _read(source: Data, key: str, columns: Choice) -> Read:
    if not isinstance(source, str | os.PathLike):
        return Read(_numbers(source, key))
    try:
        path = user_path(source)
        is_table = path.suffix.lower() in SUFFIXES
        if (size := _size(path)) > (most := _MOST_TEXT if is_table else _MOST_BYTES):
            raise InputError(
                f"{source} holds {size / 2**30:,.1f} GiB, and {most / 2**30:g} GiB is the most. Split it."
            )
        if is_table:
            return _read_table(path.absolute(), key, columns, path.stat().st_mtime_ns)
        if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".json", ".pkl", ".h5", ".gz", ".zip"):
            raise InputError(f"Cannot read {source}. Save it as .csv, .parquet, .npy or .npz.")
        return _read_file(os.path.abspath(path), key, path.stat().st_mtime_ns)
    except (OSError, ValueError, EOFError, csv.Error, zipfile.BadZipFile) as error:
        if isinstance(error, InputError):
            raise
        cause = "it holds Python objects, or is of another format" if "pickle" in str(error) else error
        raise InputError(
            f"Cannot read {source} as numbers in a .csv, .parquet, .npy or .npz ({cause})."
        ) from None


def _size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


@functools.lru_cache(maxsize=4096)
def _read_table(path: Path, key: str, choice: Choice, modified: int) -> Read:
    """The columns are in the order of the names that are given, or else of the file."""
    file, (features, rewards) = Columns(path), choice
    named = [name for name in file.numeric if name]
    paying = [file.find(name) for name in rewards]
    step = time_step(file, path)

    def in_order(names: Sequence[str]) -> np.ndarray:
        table = file.table(names)
        for row, column in np.argwhere(~np.isfinite(table))[:1]:
            raise InputError(
                f"{path}, line {file.lines[row]}: the column {names[column]!r} is NaN or infinite. "
                "Fill it in, or remove the row or the column."
            )
        return table[::step]

    if key == "rewards":
        return Read(in_order(paying or named), time_step=step)
    paying = paying or [name for name in file.names if name.lower().startswith("reward") and not rewards]
    shown = [file.find(name) for name in features] or [name for name in named if name not in paying]
    if not features and (left := [name for name in file.names if name and name not in (*shown, *paying)]):
        warn_once(
            f"these columns of {path.name} hold dates, text or an index, and are left out: {some_of(left)}"
        )
    if not shown:
        raise InputError(
            f"{path} has no column of numbers for the features. It has: {', '.join(file.names)}."
        )
    names = tuple(name.lower() for name in [*shown, *paying])
    rewards_table = in_order(paying) if paying else None
    return Read(in_order(shown), rewards_table, names, step)


@functools.lru_cache(maxsize=4096)  # so that the envs of one process share the arrays
def _read_file(path: str, key: str, modified: int) -> Read:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return Read(_numbers(loaded, path))
    with loaded:
        names = {name.lower(): name for name in loaded}
        if key not in names and len(names) != 1:
            raise InputError(f"{path} has no array named {key!r}. It has: {', '.join(loaded)}.")
        table = _numbers(loaded[names["rewards"]], path) if "rewards" in names and len(names) > 1 else None
        return Read(_numbers(loaded[names.get(key, loaded.files[0])], path), table)


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def column_names(given: Sequence[str] | str | None) -> tuple[str, ...]:
    return tuple(split_values(given.strip("[]()")) if isinstance(given, str) else map(str, given or ()))


def _numbers(values: Any, name: str) -> np.ndarray:
    array = np.asarray(values)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a table of numbers, but is {array.dtype} of shape {array.shape}.")
    if not (finite := np.isfinite(array).all(1)).all():
        raise InputError(f"{name} has a NaN or infinite value in row {finite.argmin()}.")
    return array


@functools.cache
def _generated() -> tuple[np.ndarray, np.ndarray]:
    """Each row is one of three patterns, its cue, plus noise. The cue of three rows ago pays 1."""
    generator = np.random.default_rng(0)
    patterns = generator.standard_normal((_ACTIONS, _FEATURES), dtype=np.float32)
    cues = generator.integers(_ACTIONS, size=_GENERATED_ROWS)
    noise = generator.standard_normal((_GENERATED_ROWS, _FEATURES), dtype=np.float32)
    return patterns[cues] + noise, np.eye(_ACTIONS, dtype=np.float32)[np.roll(cues, _CUE_LAG)]
