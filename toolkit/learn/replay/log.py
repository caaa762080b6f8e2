"""The rows of a replay memory, in the order in which they came.

TorchRL's storages hold each observation twice, are saved whole, and leave their files behind after a kill.
Here a row is one step and the observation after it. It points back to the row with the observation before,
and an episode opens with rows that hold only its first. Rows never change, so a save adds only the new ones.
"""

import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.errors import InputError

Columns = dict[Any, np.ndarray]
BACK, IS_STEP = "rows_back", "is_step"
LINK_BYTES = 10
_LOST = -1  # in place of BACK, for a row that a damaged file held


class Log:
    """Rows are numbered from 0 for good. The last `capacity` count, and `spare` more can still be read.

    A step is `usable` while the `depth` rows before it count. With a `folder`, the columns are files there.
    """

    def __init__(self, capacity: int, spare: int, depth: int, folder: str | None) -> None:
        self.capacity, self.size, self._depth, self._folder = capacity, capacity + spare, depth, folder
        self.columns: Columns = {}
        self.written = self.oldest = self.steps = 0
        self.usable, self._ahead = np.zeros(self.size, bool), np.zeros(self.size, np.int32)

    def read(self, key: Any, numbers: np.ndarray) -> np.ndarray:
        return self.columns[key].take(numbers % self.size, 0)

    def lineage(self, numbers: np.ndarray, count: int) -> np.ndarray:
        """For each row, the `count` - 1 before it in its episode, and then itself."""
        found = [numbers]
        for _ in range(count - 1):
            found.append(found[-1] - self.read(BACK, found[-1]))
        return np.stack(found[::-1], 1)

    def trail(self, numbers: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `most` rows of each one's episode, from itself on, as (steps, rows), and how many each has.

        Where an episode has fewer, its last row is repeated.
        """
        found, counts = [numbers], np.ones_like(numbers)
        while len(found) < most and (ahead := self._ahead[found[-1] % self.size]).any():
            found.append(found[-1] + ahead)
            counts += ahead > 0
        return np.stack(found), counts

    def steps_before(self, numbers: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The `most` steps before each in its episode, as (rows, most), and which of those exist.

        Where there are fewer, the earliest step is repeated at the start.
        """
        found, exists = [numbers], []
        for _ in range(most):
            earlier = found[-1] - self.read(BACK, found[-1])
            exists.append(self.usable[earlier % self.size])
            found.append(np.where(exists[-1], earlier, found[-1]))
        return np.stack(found[:0:-1], 1), np.stack(exists[::-1], 1)

    def append(self, rows: Mapping[Any, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places that are no longer usable, and those that now are."""
        self.columns |= {
            key: self._allocate(column) for key, column in rows.items() if key not in self.columns
        }
        end = self.written + len(rows[BACK])
        lost = self.forget_before(end - self.capacity)
        numbers = np.arange(max(self.written, end - self.size), end)
        places, self.written = numbers % self.size, end
        for key, column in self.columns.items():
            column[places] = rows[key][-len(numbers) :] if key in rows else 0
        back = self.columns[BACK][places]
        self._ahead[places] = 0
        is_linked = (back > 0) & (numbers - back >= self.oldest)
        self._ahead[(numbers - back)[is_linked] % self.size] = back[is_linked]
        lineage = self.lineage(numbers, self._depth + 1)
        is_whole = (lineage[:, 0] >= self.oldest) & (self.read(BACK, lineage) != _LOST).all(1)
        gained = places[self.columns[IS_STEP][places] & is_whole]
        self.usable[gained] = True
        self.steps += len(gained)
        return lost, gained

    def forget_before(self, number: int) -> np.ndarray:
        """Returns the places that are no longer usable."""
        gone, self.oldest = np.arange(self.oldest, min(number, self.written)), max(self.oldest, number)
        if not len(gone):
            return gone
        places = np.unique(self.trail(gone, self._depth + 1)[0] % self.size)
        lost = places[self.usable[places]]
        self.usable[lost] = False
        self.steps -= len(lost)
        return lost

    def skip_to(self, number: int) -> None:
        """Go on from there. The rows between are lost, and so is any step that needs one."""
        if not self.columns:
            self.oldest = self.written = number
        elif count := number - self.written:
            blank = {key: np.zeros((count, *own.shape[1:]), own.dtype) for key, own in self.columns.items()}
            self.append(blank | {BACK: np.full(count, _LOST, np.int32)})

    def _allocate(self, like: np.ndarray) -> np.ndarray:
        shape = (self.size, *like.shape[1:])
        if self._folder is None:
            return np.zeros(shape, like.dtype)
        try:
            # The file has no name, so it goes with the process.
            with tempfile.TemporaryFile(dir=self._folder) as file:
                if hasattr(os, "posix_fallocate"):  # a full disk under a mapped file would kill the process
                    os.posix_fallocate(file.fileno(), 0, self.size * like[:1].nbytes)
                return np.asarray(np.memmap(file, like.dtype, "w+", shape=shape))
        except OSError as error:
            raise InputError(f"Cannot keep the replay memory in {self._folder}: {error.strerror}.") from None
