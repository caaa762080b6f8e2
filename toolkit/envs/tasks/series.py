"""`toolkit/Series-v0`: decisions over recorded rows."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from toolkit.envs.tasks.recordings import Data, column_names, read_recordings, some_of
from toolkit.errors import InputError, warn_once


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
        feature_columns: Sequence[str] | str | None = None,
        reward_columns: Sequence[str] | str | None = None,
    ) -> None:
        if not isinstance(window, int) or window < 1:
            raise InputError(f"Series needs a whole window of at least 1, not {window!r}.")
        if not isinstance(holdout, float) or not 0 < holdout < 1:
            raise InputError(f"Series needs a holdout above 0 and below 1, not {holdout!r}.")
        if reward is not None and not (callable(reward) and isinstance(actions, int)):
            raise InputError("Series' reward must be a Python function, and needs actions, their number.")
        recordings = read_recordings(
            data, rewards, (column_names(feature_columns), column_names(reward_columns))
        )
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
        for use, rows_for_it in (("train on", cuts), ("evaluate on", lengths - cuts)):
            if short := [name for name, count in zip(recordings, rows_for_it, strict=True) if count < window]:
                warn_once(f"these are too short to {use} windows of {window}: {some_of(short)}")
        tables = [np.asarray(table) for _, table in self._recordings]
        if (count or 0) < 2 or (
            reward is None and not any((table != table[:, :1]).any() for table in tables)
        ):
            raise InputError(
                "There is nothing to learn: every action pays the same. Give a reward for each of two or "
                "more actions, as the columns of the rewards."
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


def _check_table(name: str, rows: np.ndarray, table: np.ndarray | None, needed: bool) -> None:
    if needed and table is None:
        raise InputError(
            f"{name} has no rewards. Give rewards, a (rows, actions) table; reward_columns, their names in a "
            "table; or a reward function."
        )
    if table is not None and len(table) != len(rows):
        raise InputError(f"{name} has {len(rows)} rows, but its rewards have {len(table)}.")
