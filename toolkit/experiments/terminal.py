"""`toolkit play`: a person against a run's policy, in the terminal."""

import secrets
from contextlib import closing
from typing import Any, Literal

import numpy as np

from toolkit.envs.adapters.turns import Turns
from toolkit.envs.batch import EnvBatch
from toolkit.errors import InputError, printable
from toolkit.models import Players
from toolkit.parallel.isolation import process_kept
from toolkit.run.loading import open_to_play
from toolkit.spaces import MASK
from toolkit.store.folder import open_checkpoint

_MOST_LISTED = 60


def play(
    run: str,
    seat: str = "0",
    seed: int | None = None,
    sample: bool | None = None,
    checkpoint: Literal["last", "best"] = "last",
    trust_code: bool = False,
    **changes: Any,
) -> None:
    players, source, _ = open_to_play(open_checkpoint(run, checkpoint), run, changes, "cpu", trust_code)
    if not isinstance(players, Players):
        raise InputError("A person can play only a run of selfplay. `toolkit video` shows any other.")
    names, seed = list(players.spaces.seats), secrets.randbits(31) if seed is None else seed
    person, generator = names.index(players.spaces.seat_named(seat)), np.random.default_rng(seed)
    actor, samples = players.acting(1), players.samples if sample is None else sample
    _say(f"You are {names[person]}. Type a move's number or name, or q to leave.")
    with process_kept(), closing(EnvBatch(source, [seed])) as envs:
        game = envs.unwrapped()[0]
        while not envs.take_episodes():
            action = actor.play(envs.observations, generator if samples else None, envs.is_init)
            if game.mover != person:
                # Where information is hidden a move may be too, and the person's view shows what is not.
                move = "has moved" if game.spaces.is_hidden else f"plays {game.move_name(int(action[0, 0]))}"
                _say(f"{names[game.mover]} {move}.")
            elif (chosen := _ask(game, np.flatnonzero(envs.observations[MASK][0]).tolist())) is None:
                return
            else:
                action[:] = chosen
            envs.step(action, reset=False)
        _say(f"\n{game.text(person)}")
    _say(_verdict(dict(zip(names, game.returns, strict=True)), names[person]))


def _ask(game: Turns, legal: list[int]) -> int | None:
    known, listed = dict[str, int](), []
    for move in legal:
        name = game.move_name(move)
        is_number = name.lstrip("-").isdigit()  # then a second number would only confuse
        known |= {_folded(name): move} if is_number else {str(move): move, _folded(name): move}
        listed.append(name if is_number else f"{move}: {name}")
    more = f", and {len(listed) - _MOST_LISTED} more" * (len(listed) > _MOST_LISTED)
    _say(f"\n{game.text(game.mover)}\nMoves: {', '.join(listed[:_MOST_LISTED])}{more}")
    while True:
        try:
            typed = _folded(input("Your move: "))
        except EOFError:
            return None
        if typed in known:
            return known[typed]
        if typed in ("q", "quit", "exit"):
            return None
        _say(f"{typed!r} is not one of the legal moves.")


def _verdict(returns: dict[str, float], person: str) -> str:
    own, best = returns[person], max(paid for name, paid in returns.items() if name != person)
    word = "You win" if own > best else "You lose" if own < best else "You tie for first"
    return f"{word}: {', '.join(f'{name} {paid:g}' for name, paid in returns.items())}"


def _folded(text: str) -> str:
    return "".join(text.split()).casefold()


def _say(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), flush=True)
