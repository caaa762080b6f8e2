"""One policy of a game, and where its seats are in the game's observations and batches."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from toolkit.models.actor_critic import ActorCritic
from toolkit.models.architecture import Architecture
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

    def steps(self, moves: TensorDict, is_trained: Tensor) -> TensorDict:
        """Each seat's moves follow each other, as if it alone acted. With a memory, it has its own rows."""
        if self.model.is_recurrent:
            return torch.cat([self._steps_from_the_start(moves, is_trained, seat) for seat in self._seats])
        return self._steps(moves, is_trained & self.plays[moves["seat"]])

    def _steps_from_the_start(self, moves: TensorDict, is_trained: Tensor, seat: int) -> TensorDict:
        """After another seat's moves, its stored memory would not be read."""
        order = (moves["seat"] != seat).int().argsort(dim=1, stable=True)
        own = moves.gather(1, order)
        part = self._steps(own, is_trained.gather(1, order) & (own["seat"] == seat))
        for source, into in ((own, part), (own["next"], part["next"])):
            into["core_state"] = source["core_state"].unflatten(-1, (len(self.plays), -1))[..., seat, :]
        return part

    def _steps(self, moves: TensorDict, played: Tensor) -> TensorDict:
        follows = (moves["seat"].diff() == 0) & (moves["game"].diff() == 0)
        goes_on = functional.pad(follows & played[:, 1:], (0, 1))
        terminated = moves["has_ended"] | ~played
        truncated = ~(terminated | goes_on)
        signals = {
            "is_init": functional.pad(~follows, (1, 0)),
            ("next", "reward"): moves["reward"] * played,
            ("next", "terminated"): terminated,
            ("next", "truncated"): truncated,
            ("next", "done"): terminated | truncated,
        }
        part = TensorDict({key: own[..., None] for key, own in signals.items()}, moves.shape, moves.device)
        for source, into in ((moves, part), (moves["next"], part["next"])):
            into.update(self.inputs(source))
            if self.model.spaces.masked:
                into[MASK] = into[MASK] | ~played[..., None]
        # Another side's action may be out of range, and a rival's so unlikely that its ratio overflows.
        part["action"] = moves["action"] * played[..., None]
        part["action_log_prob"] = moves["action_log_prob"] * played
        part["collector", "mask"], part["discounted_return"] = played, moves["to_go"]
        if "info" in moves:
            part["next", "info"] = moves["info"]
        return part
