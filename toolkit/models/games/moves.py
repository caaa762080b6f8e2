"""A game's batches as moves whose outcomes are known, however many batches later those come."""

from typing import Any

import numpy as np
from tensordict import TensorDict

from toolkit.models.games.outcomes import outcomes
from toolkit.spaces.game import IS_CLOSING, SEAT, SIGNALS, GameSpaces

MOVES = "moves"
Moves = dict[Any, np.ndarray]
"""Arrays with a row for each env. `game` counts up along a row."""


def settle(batch: TensorDict, held: Moves, spaces: GameSpaces) -> tuple[Moves, Moves]:
    """The moves to learn from, one seat after another, and the moves to hold for the next call.

    Each seat's latest move is held, and its move from `held` takes its place. So every move is given once,
    and the shape is the batch's. `held` has a column for each seat.
    """
    moves, seats = _with_outcomes(batch, spaces), len(spaces.seats)
    for key, values in _brought_up_to_date(held, moves, batch["is_init"][:, 0].numpy()).items():
        moves[key][:, :seats] = values
    order = moves["seat"].argsort(1, kind="stable")
    is_latest = np.diff(np.sort(moves["seat"], 1), append=seats) > 0
    rows = np.arange(len(batch))[:, None]
    given, held = (
        {key: values[rows, order[own].reshape(len(batch), -1)] for key, values in moves.items()}
        for own in (~is_latest, is_latest)
    )
    return given, held | {"game": held["game"] - moves["game"][:, -1:]}


def nothing_held(batch: TensorDict, spaces: GameSpaces) -> Moves:
    seats = len(spaces.seats)
    blank = {key: values[:, :seats] for key, values in _with_outcomes(batch, spaces).items()}
    return blank | {"counts": np.zeros_like(blank["counts"]), "game": blank["game"] - 2}


def _with_outcomes(batch: TensorDict, spaces: GameSpaces) -> Moves:
    """First comes a column for each seat, with what happens to it before its first move here."""
    (envs, steps), seats = batch.shape, len(spaces.seats)
    rows, step = np.arange(envs)[:, None], np.pad(np.arange(steps), (seats, 0))
    seat = np.concatenate([np.tile(np.arange(seats), (envs, 1)), batch[SEAT].numpy()], 1)
    found = outcomes(batch, spaces, step, seat)._asdict()
    last_step, after = found.pop("last_step"), batch["next"]
    seen = [key for key in after.keys() if key in batch.keys()]  # noqa: SIM118
    moves: Moves = {key: batch[key].numpy()[:, step] for key in (*seen, "action", "action_log_prob")}
    moves |= {("info", key): values.numpy()[:, step] for key, values in after.get("info", {}).items()}
    moves |= {("next", key): after[key].numpy()[rows, last_step] for key in seen}
    moves["game"] = batch["is_init"].numpy()[..., 0].cumsum(1)[:, step]
    return moves | found | {"seat": seat, "counts": moves[SIGNALS][..., IS_CLOSING] == 0}


def _brought_up_to_date(held: Moves, moves: Moves, is_new_game: np.ndarray) -> Moves:
    """A move that still waits as a new game begins was lost with its env, and stays unknown."""
    news = {key: values[:, : held["seat"].shape[1]] for key, values in moves.items()}
    goes_on = (held["game"] == 0) & ~is_new_game
    waits = goes_on & ~held["is_settled"]
    found = {key: values.copy() for key, values in held.items()}
    found["to_go"] += news["to_go"] * goes_on
    found["reward"] += news["reward"] * waits
    for key in found:
        if key in ("has_ended", "moves_again", "is_settled") or key[0] == "next":
            found[key][waits] = news[key][waits]
    return found
