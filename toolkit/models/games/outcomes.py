"""What came of each move in a batch, for the seat that made it."""

from typing import NamedTuple

import numpy as np
from tensordict import TensorDict

from toolkit.spaces.game import SEAT, SIGNALS, GameSpaces


class Outcomes(NamedTuple):
    """Each has the shape of the moves that were asked about."""

    reward: np.ndarray  # all that the seat is paid until its next turn
    to_go: np.ndarray  # the same until the end of its game, or of the row
    has_ended: np.ndarray
    moves_again: np.ndarray
    is_settled: np.ndarray  # false if the row ends too soon
    last_step: np.ndarray  # the step that settles it


def outcomes(batch: TensorDict, spaces: GameSpaces, step: np.ndarray, seat: np.ndarray) -> Outcomes:
    """For each `seat` of each row, from that `step` on."""
    next_seat, signals, done, terminated = (
        batch["next", key].numpy() for key in (SEAT, SIGNALS, "done", "terminated")
    )
    (envs, steps), seats = next_seat.shape, len(spaces.seats)
    is_out = (signals[..., spaces.is_out] > 0) | terminated
    is_next = (next_seat[..., None] == np.arange(seats)) & ~is_out
    is_settled = is_out | is_next | done
    # Backwards in time, for each env and seat. The last column is what is known beyond the row: nothing.
    owed, to_go = np.zeros((2, envs, steps + 1, seats), np.float32)
    settled_at = np.full((envs, steps + 1, seats), steps - 1)
    for now in reversed(range(steps)):
        paid = signals[:, now, spaces.rewards]
        owed[:, now] = paid + owed[:, now + 1] * ~is_settled[:, now]
        to_go[:, now] = paid + to_go[:, now + 1] * ~done[:, now]
        settled_at[:, now] = np.where(is_settled[:, now], now, settled_at[:, now + 1])
    rows = np.arange(envs)[:, None]
    start = (rows, step, seat)
    end = (rows, settled_at[start], seat)
    return Outcomes(owed[start], to_go[start], is_out[end], is_next[end], is_settled[end], settled_at[start])
