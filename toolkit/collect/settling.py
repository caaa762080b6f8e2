"""A collector for a turn-based game, whose batches also say what came of each seat's moves."""

import torch
from tensordict import TensorDict

from toolkit.collect.positions import Positions
from toolkit.collect.protocol import Collected, Collector, Wrapping
from toolkit.models.games.moves import MOVES, Moves, nothing_held, settle
from toolkit.spaces.game import GameSpaces

_HELD = "held_moves"


class Settling(Wrapping):
    """The moves that it holds are part of each env's position, so a resume has them on every rank."""

    def __init__(self, collector: Collector, spaces: GameSpaces) -> None:
        super().__init__(collector)
        self._spaces = spaces

    def start(self, frames: int, positions: Positions | None = None) -> None:
        self._held: Moves | None = None
        self._stored = positions or {}
        super().start(frames, positions)

    def collect(self) -> Collected:
        collected = self._collector.collect()
        batch, places = collected.batch, collected.positions or {}
        envs = batch["env"][:, 0].tolist()
        moves, held = settle(batch, self._held or self._first_held(batch, envs), self._spaces)
        self._held = held
        batch[MOVES] = TensorDict({key: torch.from_numpy(own) for key, own in moves.items()}, batch.shape)
        for row, env in enumerate(envs):
            if env in places:
                places[env][_HELD] = {key: values[row] for key, values in held.items()}
        return collected

    def _first_held(self, batch: TensorDict, envs: list[int]) -> Moves:
        held = nothing_held(batch, self._spaces)
        for row, env in enumerate(envs):
            for key, values in self._stored.get(env, {}).get(_HELD, {}).items():
                held[key][row] = values
        return held
