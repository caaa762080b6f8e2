"""The policies of a turn-based game, as one agent."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from toolkit.errors import InputError
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.agent import Agent, share_statistics, with_steps
from toolkit.models.architecture import Architecture
from toolkit.models.decider import Tensors, with_state
from toolkit.models.distribution import FORBIDDEN, ActionDistribution, choose_tensors
from toolkit.models.games.moves import MOVES
from toolkit.models.games.side import Side
from toolkit.parallel import Ranks
from toolkit.spaces.game import DRAW, SEAT, SIGNALS, GameSpaces
from toolkit.spaces.layout import has_key


class Players(Agent):
    """An `ActorCritic` for each group of seats with the same spaces, or for each seat.

    In a share `past_games` of the training games, its `rivals` play every seat but one. See
    `Run.make_players`.
    """

    spaces: GameSpaces
    gives_outputs = True

    def __init__(
        self, spaces: GameSpaces, architecture: Architecture, share: bool, past_games: float, samples: bool
    ) -> None:
        super().__init__()
        for key in architecture.critic_keys:
            if not any(has_key(own.observation_space, key) for own in spaces.seats.values()):
                raise InputError(f"--critic-keys: no seat's observation has a key {key!r}.")
        self.spaces, self.architecture = spaces, architecture
        self._share, self.past_games, self.samples = share, past_games, samples
        groups = spaces.groups if share else {name: [name] for name in spaces.seats}
        self._sides = {title: Side(spaces, names, architecture) for title, names in groups.items()}
        self.sides = nn.ModuleList(self._sides.values())
        self.state_size = len(spaces.seats) * max(own.state_size for own in self.policies.values())
        self.actor_leaves = spaces.leaves

    @classmethod
    def from_config(cls, spaces: GameSpaces, config: Any) -> "Players":
        architecture = dataclasses.replace(Architecture.from_config(config), critic=True)
        return cls(spaces, architecture, config.share, config.past_games, config.is_hidden(spaces))

    @property
    def policies(self) -> dict[str, ActorCritic]:
        """Each by the name of its group or seat."""
        return {title: own.model for title, own in self._sides.items()}

    @property
    def rivals(self) -> dict[str, ActorCritic]:
        """The earlier ones, by the same names."""
        return {title: own.rival for title, own in self._sides.items()}

    def policy_of(self, seat: Any) -> ActorCritic:
        name = self.spaces.seat_named(seat)
        return next(own.model for own in self._sides.values() if name in own.names)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the policies' own."""
        found = self.state_dict().items()
        return {name: own.to("cpu", copy=True) for name, own in found if name.split(".")[2] == "model"}

    @torch.no_grad()
    def split(self, batch: TensorDict, ranks: Ranks | None = None) -> dict[str, TensorDict]:
        """A collected batch as one for each policy, in which a step goes from a seat's turn to its next.

        `("collector", "mask")` is false for a rival's moves. Each seat's latest move in an env comes with a
        later batch. A policy that has no moves of its own, on all `ranks`, is left out.
        """
        return with_steps(dict(zip(self._sides, self._parts(batch), strict=True)), ranks)

    def _parts(self, batch: TensorDict) -> list[TensorDict]:
        if (moves := batch.get(MOVES, None)) is None:
            raise InputError("A game's batches must come from make_collector(run.env, players, config).")
        is_known = moves["counts"] & (moves["has_ended"] | moves["moves_again"])
        is_trained = is_known & (moves[SIGNALS][..., DRAW] >= self.past_games)
        return [own.steps(moves, is_trained) for own in self._sides.values()]

    def decide(self, inputs: Mapping[str, Tensor], sample: bool) -> Tensors:
        seat, is_past = inputs[SEAT], inputs[SIGNALS][:, DRAW] < self.past_games
        count, memory = len(self.spaces.seats), {}
        if self.state_size:
            memories = inputs["core_state"].unflatten(1, (count, -1))
            is_mover = (seat[:, None] == torch.arange(count, device=seat.device))[..., None]
            memory["core_state"] = (memories * is_mover).sum(1)
        outputs = inputs[SIGNALS].new_zeros(len(seat), self.spaces.output_width)
        for side in self._sides.values():
            own = side.inputs(inputs) | memory
            for model, acts in [(side.model, ~is_past), (side.rival, is_past)][: 1 + bool(self.past_games)]:
                scores, state = model.outputs(own)
                acts = (acts & side.plays[seat])[:, None]
                scores = functional.pad(scores, (0, outputs.shape[1] - scores.shape[1]), value=FORBIDDEN)
                outputs = scores.where(acts, outputs)
                if state is not None:
                    memories = state[:, None].where(is_mover & acts[..., None], memories)
        return with_state({"outputs": outputs}, memories.flatten(1) if self.state_size else None)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        return ActionDistribution(self.spaces, outputs, None).log_prob(action)

    def greedy(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        decision = self.decide(inputs, sample=False)
        return choose_tensors(self.spaces, decision["outputs"]), decision.get("next_core_state")

    def value(self, inputs: Mapping[str, Tensor]) -> None:
        """Each of its `policies` has its own."""

    def statistics(self, batch: TensorDict) -> list[Tensor]:
        pairs = zip(self.policies.values(), self._parts(batch), strict=True)
        return [sums for model, part in pairs for sums in model.statistics(part)]

    def add_statistics(self, statistics: list[Tensor]) -> None:
        share_statistics(self.policies.values(), statistics)

    def describe(self) -> dict[str, Any]:
        own = {
            "kind": "players",
            "share": self._share,
            "past_games": self.past_games,
            "samples": self.samples,
        }
        return own | {"spaces": self.spaces.describe(), "architecture": self.architecture.describe()}

    @classmethod
    def from_description(cls, description: dict[str, Any], **code: Any) -> "Players":
        architecture = Architecture.from_description(description["architecture"], code)
        spaces = GameSpaces.from_description(description["spaces"])
        with torch.random.fork_rng(devices=[]):  # loading a policy must not move the caller's generator
            return cls(
                spaces, architecture, *(description[key] for key in ("share", "past_games", "samples"))
            )
