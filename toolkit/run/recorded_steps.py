"""`toolkit eval --record`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.envs.batch import Step
from toolkit.errors import InputError
from toolkit.files import replacing, user_path
from toolkit.logs.files import array_name
from toolkit.memory_limit import require_memory
from toolkit.spaces import MASK, Arrays, Spaces

_ROWS_BETWEEN_CHECKS = 100


class Recording:
    """One row for each step, episode after episode. Actions are as the env got them."""

    def __init__(self, file: str | Path, spaces: Spaces) -> None:
        self._path, self._spaces = user_path(file).absolute(), spaces
        if self._path.suffix.lower() != ".npz" or not self._path.parent.is_dir() or self._path.is_dir():
            raise InputError(f"--record must name an .npz file in a folder that exists, and {file} does not.")
        self._steps: list[Arrays] = []
        self._playing: dict[int, list[Arrays]] = defaultdict(list)
        self._count = 0

    def add(self, rows: Sequence[int], seen: Arrays, actions: np.ndarray, step: Step) -> None:
        self._count += len(rows)
        if self._count % _ROWS_BETWEEN_CHECKS < len(rows):
            row_bytes = self._spaces.frame_bytes + 1_000  # with Python's own objects
            needed = 2 * (self._count + _ROWS_BETWEEN_CHECKS) * row_bytes  # writing makes a copy
            require_memory(needed, "The recording", "Lower --episodes")
        spaces = self._spaces
        columns = {array_name("observations", leaf.path): seen[leaf.key] for leaf in spaces.leaves}
        columns |= {array_name("next_observations", x.path): step.observations[x.key] for x in spaces.leaves}
        columns |= {array_name("actions", path): own for path, own in spaces.action_columns(actions).items()}
        columns |= {"rewards": step.rewards, "terminated": step.terminated, "truncated": step.truncated}
        columns |= {MASK: seen[MASK]} if spaces.masked else {}
        for row in rows:
            self._playing[row].append({name: np.array(column[row]) for name, column in columns.items()})

    def end_episodes(self) -> None:
        for row in sorted(self._playing):
            last = (steps := self._playing.pop(row))[-1]
            last["truncated"] = last["truncated"] | ~last["terminated"]  # evaluation may have cut it
            self._steps += steps

    def write(self) -> None:
        arrays = {name: np.stack([step[name] for step in self._steps]) for name in self._steps[0]}
        with replacing(self._path) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
