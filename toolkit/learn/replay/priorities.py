"""Drawing places in proportion to their priorities.

TorchRL's `PrioritizedSampler` cannot give a place no chance at all, as an episode's opening rows need.
"""

import numpy as np

_BLOCK = 64
_LEAST_ERROR = 1e-6


class Priorities:
    def __init__(self, size: int, exponent: float) -> None:
        self._blocks, self._exponent = np.zeros((-(-size // _BLOCK), _BLOCK), np.float32), exponent
        self.values, self._sums = self._blocks.reshape(-1), np.zeros(len(self._blocks))
        self.highest = 1.0  # what a new step gets, so that it is soon drawn

    def set(self, places: np.ndarray, values: np.ndarray | float) -> None:
        self.values[places] = values
        touched = np.unique(places // _BLOCK)
        self._sums[touched] = self._blocks[touched].sum(1, np.float64)

    def learn(self, places: np.ndarray, errors: np.ndarray) -> None:
        values = (np.abs(errors) + _LEAST_ERROR) ** self._exponent
        self.highest = max(self.highest, float(values.max()))
        self.set(places, values)

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        totals, shares = self._sums.cumsum(), 1 - generator.random((2, count))
        blocks = totals.searchsorted(shares[0] * totals[-1])
        within = self._blocks[blocks].cumsum(1, np.float64)
        return blocks * _BLOCK + (within < shares[1, :, None] * within[:, -1:]).sum(1)

    def weights(self, places: np.ndarray, correction: float) -> np.ndarray:
        """They average 1. A `correction` of 1 makes up for the unequal chances in full."""
        weights = self.values[places] ** np.float32(-correction)
        return weights / weights.mean()
