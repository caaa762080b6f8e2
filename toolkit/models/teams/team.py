"""The policies of an env with several agents, as one agent."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from toolkit.errors import InputError
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.agent import Agent, share_statistics, with_steps
from toolkit.models.architecture import Architecture
from toolkit.models.decider import Tensors, with_state
from toolkit.models.distribution import chances, choose_tensors
from toolkit.models.teams.members import OVERVIEW, Member, critics_leaves
from toolkit.parallel import Ranks
from toolkit.spaces import MASK, Arrays
from toolkit.spaces.joint import PRESENT, REWARDS, TERMINATED, TRUNCATED, TeamSpaces

_Tensors = Mapping[str, Tensor]


class Team(Agent):
    """An `ActorCritic` for each group of agents with the same spaces, or for each agent. See `Run.make_team`.

    A central critic also sees the env's state, or else what all the agents observe.
    """

    spaces: TeamSpaces
    output_order: Tensor
    agent_order: Tensor
    gives_outputs = True

    def __init__(self, spaces: TeamSpaces, architecture: Architecture, share: bool, central: bool) -> None:
        super().__init__()
        if central and architecture.network != "towers":
            raise InputError("A central critic needs --network towers. Use that, or --critic local.")
        self.spaces, self.architecture, self._share, self._central = spaces, architecture, share, central
        groups = spaces.groups if share else {name: [name] for name in spaces.agents}
        self._for_critics = critics_leaves(spaces, architecture) if central else []
        self._members = [Member(spaces, names, architecture, self._for_critics) for names in groups.values()]
        self.members = nn.ModuleList(self._members)
        self._titles = list(groups)
        self.state_sizes = [len(own.names) * own.model.state_size for own in self._members]
        self.state_size = sum(self.state_sizes)
        read = {key for own in self._members for leaf in own.model.actor_leaves for key in own.keys[leaf.key]}
        read |= {PRESENT} if self.state_size else set()
        self.actor_leaves = [leaf for leaf in spaces.leaves if leaf.key in read]
        for name, part in (("output_order", "outputs"), ("agent_order", "agents")):
            places = torch.cat([getattr(own, part).flatten() for own in self._members])
            self.register_buffer(name, places.argsort(), persistent=False)

    @classmethod
    def from_config(cls, spaces: TeamSpaces, config: Any) -> "Team":
        architecture = dataclasses.replace(Architecture.from_config(config), critic=True)
        return cls(spaces, architecture, config.share, config.critic == "central")

    @property
    def policies(self) -> dict[str, ActorCritic]:
        """Each by the name of its group or agent."""
        return {title: own.model for title, own in zip(self._titles, self._members, strict=True)}

    @torch.no_grad()
    def split(self, batch: TensorDict, ranks: Ranks | None = None) -> dict[str, TensorDict]:
        """A collected batch as one for each policy, with a row for each of its agents in each env.

        Rewards and end flags are the agent's own, and `("collector", "mask")` is false where it was absent.
        A policy whose agents were all absent throughout, on all `ranks`, is left out.
        """
        parts = self._parts(batch, self._shown_to_critics(batch), self._shown_to_critics(batch["next"]))
        return with_steps(dict(zip(self._titles, parts, strict=True)), ranks)

    def decide(self, inputs: _Tensors, sample: bool) -> Tensors:
        outputs, state = self._outputs(inputs)
        return with_state({"outputs": outputs}, state)

    def action_std(self) -> Tensor | None:
        if not self.spaces.continuous:
            return None
        by_output = torch.ones(self.spaces.output_width, device=self.device)
        for own in self._members:
            if (std := own.model.action_std()) is not None:
                by_output[own.outputs[:, -own.model.spaces.continuous :]] = std
        return by_output[-self.spaces.continuous :]

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        """For each agent."""
        found = [
            own.model.log_prob(outputs[..., own.outputs], action[..., own.actions]) for own in self._members
        ]
        return torch.cat(found, -1).index_select(-1, self.agent_order)

    def in_numpy(self, envs: int) -> Callable[[Arrays], np.ndarray] | None:
        networks = [own.model.in_numpy(envs * len(own.names)) for own in self._members]
        if not all(networks):
            return None

        def outputs(observations: Arrays) -> np.ndarray:
            count = len(observations[PRESENT])
            joint = np.empty((count, self.spaces.output_width), np.float32)
            for own, network in zip(self._members, cast(list[Any], networks), strict=True):
                rows = network(own.numpy_rows(observations))
                joint[:, own.places["outputs"]] = rows.reshape(count, len(own.names), -1)
            return joint

        return outputs

    def greedy(self, inputs: _Tensors) -> tuple[Tensor, Tensor | None]:
        outputs, state = self._outputs(inputs)
        return choose_tensors(self.spaces, outputs), state

    def probabilities(self, inputs: _Tensors) -> Tensor | None:
        return chances(self.spaces, self._outputs(inputs)[0], inputs.get(MASK))

    def value(self, inputs: _Tensors) -> Tensor | None:
        """For each agent."""
        each = zip(self._members, self._rows(inputs, self._shown_to_critics(inputs)), strict=True)
        values = [own.by_env(cast(Tensor, own.model.value(rows))) for own, rows in each]
        return torch.cat(values, 1).index_select(1, self.agent_order)

    def statistics(self, batch: TensorDict) -> list[Tensor]:
        state = {leaf.key: batch[leaf.key] for leaf in self._for_critics if leaf.kind != "features"}
        pairs = zip(self._members, self._parts(batch, state, {}), strict=True)
        return [sums for own, part in pairs for sums in own.model.statistics(part)]

    def add_statistics(self, statistics: list[Tensor]) -> None:
        share_statistics(self.policies.values(), statistics)

    def metrics(self) -> dict[str, Tensor]:
        found = ((title, model.metrics()) for title, model in self.policies.items())
        return {f"{name}_{title}": value for title, own in found for name, value in own.items()}

    def describe(self) -> dict[str, Any]:
        own = {"kind": "team", "share": self._share, "central": self._central}
        return own | {"spaces": self.spaces.describe(), "architecture": self.architecture.describe()}

    @classmethod
    def from_description(cls, description: dict[str, Any], **code: Any) -> "Team":
        architecture = Architecture.from_description(description["architecture"], code)
        spaces = TeamSpaces.from_description(description["spaces"])
        with torch.random.fork_rng(devices=[]):  # loading a policy must not move the caller's generator
            return cls(spaces, architecture, description["share"], description["central"])

    def _outputs(self, inputs: _Tensors) -> tuple[Tensor, Tensor | None]:
        outputs, states = [], []
        for own, rows in zip(self._members, self._rows(inputs, {}), strict=True):
            scores, state = own.model.outputs(rows)
            outputs.append(own.by_env(scores).flatten(1))
            if state is not None:
                states.append((own.by_env(state) * inputs[PRESENT][:, own.agents, None]).flatten(1))
        joint = torch.cat(outputs, 1).index_select(1, self.output_order)
        return joint, torch.cat(states, 1) if states else None

    def _rows(self, joint: _Tensors, for_critics: _Tensors) -> list[dict[str, Tensor]]:
        """Each policy's inputs."""
        found = [own.rows(joint) | own.repeated(for_critics) for own in self._members]
        if self.state_size:
            states = joint["core_state"].split(self.state_sizes, -1)
            for own, rows, state in zip(self._members, found, states, strict=True):
                rows["core_state"] = own.by_agent(state.unflatten(-1, (len(own.names), -1)))
        return found

    def _shown_to_critics(self, joint: _Tensors) -> dict[str, Tensor]:
        if not self._central or self.spaces.state is not None:
            return {leaf.key: joint[leaf.key] for leaf in self._for_critics}
        # As each agent's own network reads it, so an absent one is zeros that no normaliser has seen.
        shown = joint[PRESENT] + joint[TRUNCATED]
        features = [own.encoded(joint) * shown[..., own.agents, None] for own in self._members]
        return {OVERVIEW: torch.cat([*(part.flatten(-2) for part in features), shown], -1)}

    def _parts(self, batch: TensorDict, shown: _Tensors, shown_next: _Tensors) -> list[TensorDict]:
        after, present = batch["next"], batch[PRESENT] > 0
        terminated = (after[TERMINATED] > 0) | ~present
        done = terminated | (after[TRUNCATED] > 0) | after["done"]
        is_new = batch["is_init"] | torch.cat([torch.zeros_like(present[:, :1]), ~present[:, :-1]], 1)
        numbers: dict[Any, Tensor] = {("collector", "mask"): present}
        numbers |= {key: batch[key] for key in ("action_log_prob", "discounted_return")}
        columns = {"is_init": is_new, ("next", "reward"): after[REWARDS], ("next", "done"): done}
        columns |= {("next", "terminated"): terminated, ("next", "truncated"): done & ~terminated}
        info = after.get("info", {})  # the mean over the agents, and so the same for each
        columns |= {("next", "info", key): value.expand_as(present) for key, value in info.items()}
        parts = []
        each = zip(self._members, self._rows(batch, shown), self._rows(after, shown_next), strict=True)
        for own, rows, following in each:
            action = own.by_agent(batch["action"][..., own.actions])
            entries: dict[Any, Any] = {"action": action if own.model.spaces.continuous else action.long()}
            entries |= rows | {("next", key): value for key, value in following.items()}
            entries |= {key: own.by_agent(value[..., own.agents, None]) for key, value in columns.items()}
            entries |= {
                key: own.by_agent(value[..., own.agents, None])[..., 0] for key, value in numbers.items()
            }
            parts.append(TensorDict(entries, action.shape[:2], batch.device))
        return parts
