"""Logged observations and actions, in place of a collector."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from toolkit.collect.protocol import Collected
from toolkit.errors import InputError
from toolkit.logs.log import read_decisions
from toolkit.parallel import Ranks
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces import Spaces


class Decisions:
    """A collector whose batches are `size` of the rows in `data`, each once before any comes again.

    The last rows, a share `validation` of them, are held out as one block, because neighbours are alike.
    Each of the `ranks` gets its own `size` rows. With a `sequence`, a row is that many consecutive steps,
    after as many that only fill a core's memory and are false in `("collector", "mask")`.
    """

    def __init__(
        self,
        data: str,
        spaces: Spaces,
        size: int,
        validation: float,
        seed: int,
        ranks: Ranks | None = None,
        sequence: int | None = None,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        rows = read_decisions(data, columns or {}, spaces, with_starts=bool(sequence))
        held = math.ceil(validation * len(rows))
        if held >= len(rows):
            raise InputError(f"--data {data} has {len(rows)} rows, and none is left beside --validation.")
        self.training, self.validation = rows[: len(rows) - held], rows[len(rows) - held :]
        self._seed, self._ranks, self._sequence = seed, ranks or Ranks(), sequence
        self._length = sequence or 1
        self._size, self._choices = max(1, size // self._length), math.ceil(len(self.training) / self._length)
        if sequence and held:
            self.validation = _sequences(self.validation, np.arange(math.ceil(held / sequence)), sequence)
        self._order: tuple[int, np.ndarray] | None = None

    def start(self, frames: int, positions: object = None) -> None:
        self._taken = frames // self._length

    def collect(self) -> Collected:
        own = self._taken + self._ranks.rank * self._size + np.arange(self._size)
        laps, places = np.divmod(own, self._choices)
        picked = np.concatenate(
            [self._shuffled(lap)[places[laps == lap]] for lap in np.unique(laps).tolist()]
        )
        self._taken += self._size * self._ranks.size
        if self._sequence:
            batch = _sequences(self.training, picked, self._sequence)
        else:
            batch = self.training[torch.from_numpy(picked)]
        return Collected(batch, self._size * self._length, [], {}, restored=True)

    def update_weights(self) -> None:
        """Nothing acts."""

    def close(self) -> None:
        """Nothing is open."""

    def _shuffled(self, lap: int) -> np.ndarray:
        if self._order is None or self._order[0] != lap:
            generator = np.random.default_rng(derive_seed(self._seed, Stream.REPLAY, lap))
            self._order = (lap, generator.permutation(self._choices))
        return self._order[1]


class Rounds:
    """A collector for a recipe that draws from a log. Each batch is empty, and counts as `size` frames."""

    def __init__(self, size: int) -> None:
        self._size = size

    def start(self, frames: int, positions: object = None) -> None:
        """Nothing has a place to go back to."""

    def collect(self) -> Collected:
        return Collected(TensorDict({}, [0]), self._size, [], {}, restored=True)

    def update_weights(self) -> None:
        """Nothing acts."""

    def close(self) -> None:
        """Nothing is open."""


def _sequences(rows: TensorDict, numbers: np.ndarray, length: int) -> TensorDict:
    places = torch.from_numpy(numbers)[:, None] * length + torch.arange(-length, length)
    batch = rows[places.clamp(0, len(rows) - 1)]
    batch["is_init"] |= (places <= 0)[..., None]
    batch["is_init"][:, 0] = True
    batch["collector", "mask"] = (torch.arange(2 * length) >= length) & (places < len(rows))
    return batch
