"""`toolkit/Series-v0`: decisions over recorded rows."""

import functools
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from toolkit.errors import InputError

_FEATURES, _ACTIONS, _CUE_LAG, _GENERATED_ROWS = 65, 3, 3, 200_000
Data = np.ndarray | str | os.PathLike
Recording = tuple[np.ndarray, np.ndarray | None]


class Series(gymnasium.Env):
    """An episode is `window` consecutive rows of one recording, shown one at a time.

    The reward is `rewards[row, action]` from a table, or `reward(rows, step, action)` from a function of the
    episode's rows. The last `holdout` of each recording is kept for evaluation.
    """

    def __init__(
        self,
        data: Data | None = None,
        rewards: Data | None = None,
        reward: Callable[[np.ndarray, int, int], float] | None = None,
        actions: int | None = None,
        window: int = 33,
        holdout: float = 0.2,
    ) -> None:
        if not isinstance(window, int) or window < 1 or not isinstance(holdout, float) or not 0 < holdout < 1:
            raise InputError("Series needs a whole window of at least 1, and a holdout between 0 and 1.")
        if reward is not None and not (callable(reward) and isinstance(actions, int)):
            raise InputError("Series' reward must be a Python function, and needs actions, their number.")
        recordings = _recordings(data, rewards)
        for name, (rows, table) in recordings.items():
            _check_table(name, rows, table, needed=reward is None)
        self._recordings, self._reward, self._window = list(recordings.values()), reward, window
        widths = {
            (rows.shape[1], actions if reward else np.asarray(table).shape[1])
            for rows, table in self._recordings
        }
        if len(widths) > 1:
            raise InputError(f"The files in {data} disagree on (features, actions): {sorted(widths)}.")
        [(features, count)] = widths
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (features,))
        self.action_space = gymnasium.spaces.Discrete(count or 0)
        lengths = np.array([len(rows) for rows, _ in self._recordings])
        cuts = lengths - np.round(lengths * holdout).astype(int)
        self._spans, self._held_out = (np.zeros_like(cuts), cuts), (cuts, lengths)
        if min(cuts.max(), (lengths - cuts).max()) < window:
            raise InputError(
                f"The longest recording has {lengths.max()} rows: too few for windows of {window} both "
                f"before and in its last {holdout:.0%}. Lower window, or change holdout."
            )

    def use_for_evaluation(self, step_limit: int | None) -> None:
        self._spans = self._held_out

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        firsts, ends = self._spans
        windows = np.maximum(ends - firsts - self._window + 1, 0)
        index = self.np_random.choice(len(windows), p=windows / windows.sum())
        start = firsts[index] + self.np_random.integers(windows[index])
        (rows, table), span = self._recordings[index], slice(start, start + self._window)
        self._rows, self._step = np.array(rows[span], np.float32), 0
        self._table = None if table is None else table[span]
        return self._rows[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        step, over, info = self._step, self._step == self._window - 1, {}
        self._step += 1
        if self._reward is not None:
            reward = self._reward(self._rows, step, int(action))
        else:
            assert self._table is not None
            reward = self._table[step, action]
            info = {"hindsight_return": float(self._table.max(1).sum())} if over else {}
        return self._rows[step if over else step + 1], float(reward), over, False, info


def _recordings(data: Data | None, rewards: Data | None) -> dict[str, Recording]:
    if data is None:
        rows, table = _generated()
        return {"the generated data": (rows, table if rewards is None else _read(rewards, "rewards")[0])}
    sources: dict[str, tuple[Data, Data | None]] = {"data": (data, rewards)}
    if isinstance(data, str | os.PathLike):
        sources = {str(data): (data, rewards)}
        if Path(data).is_dir():
            files = sorted(file for file in Path(data).glob("*.np[yz]") if not file.name.startswith("."))
            if not files or not isinstance(rewards, str | os.PathLike | None):
                raise InputError(
                    f"{data} must hold .npy or .npz files, and rewards can only be a like folder."
                )
            sources = {str(file): (file, Path(rewards) / file.name if rewards else None) for file in files}
    recordings = {}
    for name, (source, table_source) in sources.items():
        rows, own_table = _read(source, "features")
        recordings[name] = (rows, own_table if table_source is None else _read(table_source, "rewards")[0])
    return recordings


def _read(source: Data, key: str) -> Recording:
    if not isinstance(source, str | os.PathLike):
        return _numbers(source, key), None
    try:
        return _read_file(os.path.abspath(source), key, os.stat(source).st_mtime_ns)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"Cannot read {source} as an .npy or .npz file of numbers ({error}).") from None


@functools.lru_cache(maxsize=4096)  # so that the envs of one process share the arrays
def _read_file(path: str, key: str, modified: int) -> Recording:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return _numbers(loaded, path), None
    with loaded:
        if key not in loaded and len(loaded) != 1:
            raise InputError(f"{path} has no array named {key!r}. It has: {', '.join(loaded)}.")
        table = _numbers(loaded["rewards"], path) if "rewards" in loaded and len(loaded) > 1 else None
        return _numbers(loaded[key if key in loaded else loaded.files[0]], path), table


def _numbers(values: Any, name: str) -> np.ndarray:
    array = np.asarray(values)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a table of numbers, but is {array.dtype} of shape {array.shape}.")
    if not (finite := np.isfinite(array).all(1)).all():
        raise InputError(f"{name} has a NaN or infinite value in row {finite.argmin()}.")
    return array


def _check_table(name: str, rows: np.ndarray, table: np.ndarray | None, needed: bool) -> None:
    if needed and table is None:
        raise InputError(
            f"{name} has no rewards. Give rewards, a (rows, actions) table, or a reward function."
        )
    if table is not None and len(table) != len(rows):
        raise InputError(f"{name} has {len(rows)} rows, but its rewards have {len(table)}.")


@functools.cache
def _generated() -> tuple[np.ndarray, np.ndarray]:
    """Each row is one of three patterns, its cue, plus noise. The cue of three rows ago pays 1."""
    generator = np.random.default_rng(0)
    patterns = generator.standard_normal((_ACTIONS, _FEATURES), dtype=np.float32)
    cues = generator.integers(_ACTIONS, size=_GENERATED_ROWS)
    noise = generator.standard_normal((_GENERATED_ROWS, _FEATURES), dtype=np.float32)
    return patterns[cues] + noise, np.eye(_ACTIONS, dtype=np.float32)[np.roll(cues, _CUE_LAG)]
