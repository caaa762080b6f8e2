"""One policy of a game, and where its seats are in the game's observations and batches."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from toolkit.models.actor_critic import ActorCritic
from toolkit.models.architecture import Architecture
from toolkit.models.games.outcomes import Outcomes
from toolkit.spaces import MASK
from toolkit.spaces.game import GameSpaces
from toolkit.spaces.layout import has_key


class Side(nn.Module):
    """`model` plays the seats `names`. `rival` is an earlier one, which is not trained."""

    plays: Tensor

    def __init__(self, game: GameSpaces, names: Sequence[str], architecture: Architecture) -> None:
        super().__init__()
        self.names, own, shelf = list(names), game.seats[names[0]], game.shelves[names[0]]
        private = [key for key in architecture.critic_keys if has_key(own.observation_space, key)]
        self.model = ActorCritic(own, dataclasses.replace(architecture, critic_keys=tuple(private)))
        self.rival = copy.deepcopy(self.model).requires_grad_(False)
        self.keys = {x.key: x.key.replace("observation", f"observation/{shelf}", 1) for x in own.leaves}
        self._seats = [list(game.seats).index(name) for name in names]
        self.register_buffer("plays", torch.tensor([x in names for x in game.seats]), persistent=False)

    def inputs(self, joint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = {key: joint[theirs] for key, theirs in self.keys.items() if joint.get(theirs, None) is not None}
        spaces = self.model.spaces
        return own | {MASK: joint[MASK][..., : spaces.options]} if spaces.masked else own

    def moves(self, batch: TensorDict, found: Outcomes, is_trained: np.ndarray) -> TensorDict:
        """Each seat's moves follow each other, as if it alone acted. With a memory, it has its own rows."""
        sets = [[seat] for seat in self._seats] if self.model.is_recurrent else [self._seats]
        seats = np.concatenate([np.where(np.isin(found.seat, own), found.seat, np.inf) for own in sets])
        rows = np.tile(np.arange(len(batch)), len(sets))[:, None]
        order = seats.argsort(1, kind="stable")
        own = Outcomes(*(column[rows, order] for column in found))
        is_own = np.isfinite(np.sort(seats, 1))
        played = is_own & is_trained[rows, order]
        follows = (np.diff(own.seat) == 0) & (np.diff(own.game) == 0)
        goes_on = np.pad(follows & played[:, 1:], ((0, 0), (0, 1))) & ~own.has_ended
        terminated = own.has_ended | ~played
        done = terminated | ~goes_on
        columns: dict[Any, np.ndarray] = {
            "is_init": np.pad(~follows, ((0, 0), (1, 0))),
            ("next", "reward"): own.reward * played,
            ("next", "terminated"): terminated,
            ("next", "truncated"): done & ~terminated,
            ("next", "done"): done,
        }
        arrays = {key: column[..., None] for key, column in columns.items()}
        arrays |= {("collector", "mask"): played, "discounted_return": own.to_go}
        device = batch["action"].device
        index, now, later, seat, is_played, is_padding = (
            torch.tensor(array, device=device)
            for array in (rows, order, own.before_next_turn, own.seat, played, ~is_own)
        )
        part = TensorDict(
            {key: torch.tensor(x, device=device) for key, x in arrays.items()}, order.shape, device
        )
        for source, into, steps in ((batch, part, now), (batch["next"], part["next"], later)):
            into.update({key: values[index, steps] for key, values in self.inputs(source).items()})
            if self.model.spaces.masked:
                into[MASK] |= is_padding[..., None]
            if self.model.is_recurrent:
                into["core_state"] = source["core_state"].unflatten(-1, (len(self.plays), -1))[
                    index, steps, seat
                ]
        # Another side's action may be out of range, and a rival's so unlikely that its ratio overflows.
        part["action"] = batch["action"][index, now] * ~is_padding[..., None]
        part["action_log_prob"] = batch["action_log_prob"][index, now] * is_played
        for key, values in batch["next"].get("info", {}).items():
            part["next", "info", key] = values[index, now]
        return part
