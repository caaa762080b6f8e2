"""Runs of consecutive steps from a log, for an agent with a recurrent core."""

import numpy as np
import torch
from torch import Tensor

from toolkit.learn.replay.gathering import Gatherer, Rows
from toolkit.learn.replay.log import BACK, Log
from toolkit.learn.replay.steps import Steps
from toolkit.learn.replay.transitions import Sample
from toolkit.models import TensorDictAgent
from toolkit.spaces import MASK

_STATE, _EXISTS = ("burn_in", "state"), ("burn_in", "exists")
_SHARE_OF_LARGEST_ERROR = 0.9  # in a sequence's priority, as in R2D2


class Sequences:
    """One starts at any step. Where its episode ends sooner, it is padded with steps of no weight."""

    def __init__(
        self, agent: TensorDictAgent, log: Log, steps: Steps, gatherer: Gatherer, length: int, burn_in: int
    ) -> None:
        self._agent, self._log, self._steps, self._gatherer = agent, log, steps, gatherer
        self.length, self._burn_in = length, burn_in

    def from_starts(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each sequence and their weights, both as (sequences, length)."""
        trail, lengths = self._log.trail(starts, self.length)
        offsets = np.arange(self.length)
        rows = trail[np.minimum(offsets, len(trail) - 1)].T
        # An episode's first steps lie in fewer sequences than the others, and count for more in each.
        steps_before = self._log.steps_before(starts, self.length)[1].sum(1, keepdims=True)
        covering = np.minimum(steps_before + offsets + 1, self.length)
        return rows, np.where(offsets < lengths[:, None], self.length / covering, 0).astype(np.float32)

    def pad(self, columns: Sample, rows: np.ndarray, weights: np.ndarray) -> None:
        """Padding shows the last observation, so that a core which runs on sees that in its place."""
        is_real = weights.ravel() > 0
        rows = rows.ravel()
        shown = self._steps.observations(np.where(is_real, rows - self._log.read(BACK, rows), rows))
        columns |= {key: own for key, own in shown.items() if key != MASK}  # a mask stays with its action

    def first_states(self, starts: np.ndarray) -> Tensor:
        """The state stored `burn_in` steps earlier, brought up to date by the present weights."""
        if not self._burn_in:
            return self._gatherer.gather({"state": Rows("core_state", starts)})["state"]
        agent, count = self._agent, len(starts)
        rows, exists = self._log.steps_before(starts, self._burn_in)
        seen = self._steps.observations((rows - self._log.read(BACK, rows)).ravel())
        tensors = self._gatherer.gather({**seen, _STATE: Rows("core_state", rows[:, 0]), _EXISTS: exists})
        observations = {key: x.unflatten(0, (count, -1)) for key, x in agent.by_leaf(tensors).items()}
        with torch.no_grad():
            normalized = agent.normalizer(observations, agent.front.leaves)
        return agent.front.state_after(normalized, tensors[_STATE], tensors[_EXISTS])


def sequence_errors(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One for each sequence, from those of its steps."""
    is_real = weights > 0
    errors = np.abs(errors.reshape(weights.shape)) * is_real
    share = _SHARE_OF_LARGEST_ERROR
    return share * errors.max(1) + (1 - share) * errors.sum(1) / is_real.sum(1)
