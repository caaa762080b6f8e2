"""What came of each move in a batch, for the seat that made it."""

from typing import NamedTuple

import numpy as np
from tensordict import TensorDict

from toolkit.spaces.game import IS_CLOSING, SEAT, SIGNALS, GameSpaces

_UNKNOWN, _ENDED, _MOVES_AGAIN = range(3)


class Outcomes(NamedTuple):
    """Each has the shape of the batch."""

    seat: np.ndarray
    game: np.ndarray  # counts up along a row
    reward: np.ndarray  # all that the seat is paid until its next turn
    to_go: np.ndarray  # the same until the end of its game, or of the row
    has_ended: np.ndarray
    before_next_turn: np.ndarray  # the step after which the seat moves again
    is_known: np.ndarray
    is_cut_off: np.ndarray  # unknown only because the row ended too soon


def outcomes(batch: TensorDict, spaces: GameSpaces) -> Outcomes:
    after = batch["next"]
    seat, signals, next_seat, next_signals = (
        side[key].numpy(force=True) for side in (batch, after) for key in (SEAT, SIGNALS)
    )
    done, terminated, is_init = (
        flags.numpy(force=True) for flags in (after["done"], after["terminated"], batch["is_init"])
    )
    (envs, steps), seats = seat.shape, len(spaces.seats)
    is_next = (next_seat[..., None] == np.arange(seats)) & ~terminated
    is_out = (next_signals[..., spaces.is_out] > 0) | terminated
    fates = np.where(is_out, _ENDED, np.where(is_next, _MOVES_AGAIN, _UNKNOWN))
    is_settled = is_out | is_next | done
    # Backwards in time, for each env and seat. The last column is what is known beyond the row: nothing.
    owed, to_go = np.zeros((2, envs, steps + 1, seats), np.float32)
    settled_at = np.full((envs, steps + 1, seats), steps - 1)
    for step in reversed(range(steps)):
        paid = next_signals[:, step, spaces.rewards]
        owed[:, step] = paid + owed[:, step + 1] * ~is_settled[:, step]
        to_go[:, step] = paid + to_go[:, step + 1] * ~done[:, step]
        settled_at[:, step] = np.where(is_settled[:, step], step, settled_at[:, step + 1])
    rows = np.arange(envs)[:, None]
    own = (rows, np.arange(steps), seat)
    fate = fates[rows, settled_at[own], seat]
    # In a row's last round only the moves that end the game would be known, which would favour those.
    counts = (np.arange(steps) <= steps - seats) & (signals[..., IS_CLOSING] == 0)
    return Outcomes(
        seat=seat,
        game=is_init[..., 0].cumsum(1),
        reward=owed[own],
        to_go=to_go[own],
        has_ended=fate == _ENDED,
        before_next_turn=settled_at[own],
        is_known=counts & (fate != _UNKNOWN),
        is_cut_off=counts & ~is_settled[rows, settled_at[own], seat],
    )
