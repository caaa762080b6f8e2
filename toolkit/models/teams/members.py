"""One policy of a team, and where its agents are in the team's observations and actions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from toolkit.errors import InputError
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.architecture import Architecture
from toolkit.spaces import MASK, Arrays, Leaf, Spaces
from toolkit.spaces.joint import STATE, TeamSpaces
from toolkit.spaces.layout import has_key

OVERVIEW = "/".join(("observation", *STATE))


class Member(nn.Module):
    """`model` plays the agents `names`. To it, each of them in each env is one row.

    Each buffer has a row for each agent, with its columns in one of the team's arrays.
    """

    agents: Tensor
    masks: Tensor
    outputs: Tensor
    actions: Tensor

    def __init__(
        self, team: TeamSpaces, names: Sequence[str], architecture: Architecture, for_critic: Sequence[Leaf]
    ) -> None:
        super().__init__()
        self.names, own = list(names), team.agents[names[0]]
        for key in architecture.critic_keys:
            if not any(has_key(other.observation_space, key) for other in team.agents.values()):
                raise InputError(f"--critic-keys: no agent's observation has a key {key!r}.")
        self.model = _model(own, architecture, for_critic)
        self.keys = {
            leaf.key: [leaf.key.replace("observation", f"observation/{name}", 1) for name in names]
            for leaf in own.leaves
        }
        agents = np.array([list(team.agents).index(name) for name in names])

        def columns(widths: list[int], offset: int = 0) -> np.ndarray:
            return offset + np.cumsum([0, *widths])[agents, None] + np.arange(widths[agents[0]])

        everyone = team.agents.values()
        options, values = [sum(x.choices) for x in everyone], [x.continuous for x in everyone]
        choices = [len(x.choices) for x in everyone]
        self.places = {
            "agents": agents,
            "masks": columns(options),
            "outputs": np.hstack([columns(options), columns(values, sum(options))]),
            "actions": np.hstack([columns(choices), columns(values, sum(choices))]),
        }
        for name, places in self.places.items():
            self.register_buffer(name, torch.tensor(places), persistent=False)

    def rows(self, joint: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its agents' observations, of those that `joint` has, and their masks."""
        given = {key: keys for key, keys in self.keys.items() if joint.get(keys[0], None) is not None}
        rows = {key: torch.stack([joint[k] for k in keys], 1).flatten(0, 1) for key, keys in given.items()}
        if self.model.spaces.masked:
            rows[MASK] = self.by_agent(joint[MASK][..., self.masks])
        return rows

    def numpy_rows(self, joint: Arrays) -> Arrays:
        stacks = {key: np.stack([joint[k] for k in keys], 1) for key, keys in self.keys.items()}
        if self.model.spaces.masked:
            stacks[MASK] = joint[MASK][:, self.places["masks"]]
        return {key: stack.reshape(-1, *stack.shape[2:]) for key, stack in stacks.items()}

    def encoded(self, joint: Mapping[str, Tensor]) -> Tensor:
        """Its agents' observations as their own network reads them, by env and agent."""
        rows = self.model.normalizer(self.rows(joint), self.model.actor_leaves)
        return self.by_env(cast(Any, self.model.network).encoder(rows))

    def repeated(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: torch.stack([value] * len(self.names), 1).flatten(0, 1) for key, value in shared.items()}

    def by_agent(self, values: Tensor) -> Tensor:
        """From (envs, ..., agents, width) to (rows, ..., width)."""
        return values.movedim(-2, 1).flatten(0, 1)

    def by_env(self, rows: Tensor) -> Tensor:
        """The reverse."""
        return rows.unflatten(0, (-1, len(self.names))).movedim(1, -2)


def critics_leaves(team: TeamSpaces, architecture: Architecture) -> list[Leaf]:
    """What a central critic sees besides its agent's observation."""
    if team.state is not None:
        return [leaf for leaf in team.leaves if leaf.path[:2] == STATE]
    width = len(team.agents)
    for names in team.groups.values():
        with torch.random.fork_rng(devices=[]):
            network = cast(Any, _model(team.agents[names[0]], architecture, []).network)
        width += len(names) * network.encoder.width
    return [Leaf(OVERVIEW, STATE, "features", Box(-np.inf, np.inf, (width,)), np.dtype(np.float32))]


def _model(own: Spaces, architecture: Architecture, for_critic: Sequence[Leaf]) -> ActorCritic:
    spaces = own.with_leaves([*own.leaves, *for_critic])
    keys = [key for key in architecture.critic_keys if has_key(own.observation_space, key)]
    if for_critic:
        keys.append("/".join(STATE))
    return ActorCritic(spaces, dataclasses.replace(architecture, critic_keys=tuple(keys)))
