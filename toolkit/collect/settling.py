"""A collector for a turn-based game, whose batches also say what came of each seat's moves."""

from collections.abc import Iterator

import torch
from tensordict import TensorDict

from toolkit.collect.positions import Positions
from toolkit.collect.protocol import Collected, Collector, Wrapping
from toolkit.models.games.moves import MOVES, nothing_held, settle
from toolkit.spaces.game import GameSpaces

_HELD = "held_moves"


class Settling(Wrapping):
    """The moves that it holds are part of each env's position, so a resume has them on every rank."""

    def __init__(self, collector: Collector, spaces: GameSpaces) -> None:
        super().__init__(collector)
        self._spaces = spaces

    def start(self, frames: int, positions: Positions | None = None) -> None:
        self._held = {env: place[_HELD] for env, place in (positions or {}).items() if _HELD in place}
        super().start(frames, positions)

    def collect(self) -> Collected:
        collected = self._collector.collect()
        batch, envs = collected.batch, collected.batch["env"][:, 0].tolist()
        parts = [self._settled(batch[rows], envs[rows]) for rows in _without_repeats(envs)]
        batch[MOVES] = parts[0] if len(parts) == 1 else torch.cat(parts)
        for env, place in (collected.positions or {}).items():
            place[_HELD] = self._held[env]
        return collected

    def _settled(self, batch: TensorDict, envs: list[int]) -> TensorDict:
        held = nothing_held(batch[:, :1], self._spaces)
        for row, env in enumerate(envs):
            for key, values in self._held.get(env, {}).items():
                held[key][row] = values
        moves, held = settle(batch, held, self._spaces)
        self._held |= {env: {key: own[row] for key, own in held.items()} for row, env in enumerate(envs)}
        return TensorDict({key: torch.from_numpy(own) for key, own in moves.items()}, batch.shape)


def _without_repeats(envs: list[int]) -> Iterator[slice]:
    """The server's rows come in any order, and a fast env may have several."""
    start, seen = 0, set[int]()
    for row, env in enumerate(envs):
        if env in seen:
            yield slice(start, row)
            start, seen = row, set()
        seen.add(env)
    yield slice(start, None)
