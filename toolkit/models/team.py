"""The policies of an env with several agents, as one agent."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from toolkit.config.files import to_stored
from toolkit.errors import InputError
from toolkit.graphs.gpu import GpuOptions
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.agent import Actor, Agent, DeviceActor
from toolkit.models.architecture import Architecture
from toolkit.models.distribution import chances, choose_tensors
from toolkit.models.team_acting import TeamActing
from toolkit.models.team_members import OVERVIEW, Member, critics_leaves
from toolkit.spaces import MASK
from toolkit.spaces.team import PRESENT, REWARDS, TERMINATED, TRUNCATED, TeamSpaces

_Tensors = Mapping[str, Tensor]


class Team(Agent):
    """An `ActorCritic` for each group of agents with the same spaces, or for each agent. See `Run.make_team`.

    A central critic also sees the env's state, or else what all the agents observe.
    """

    spaces: TeamSpaces
    output_order: Tensor
    agent_order: Tensor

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
    def split(self, batch: TensorDict) -> dict[str, TensorDict]:
        """A collected batch as one for each policy, with a row for each of its agents in each env.

        Rewards and end flags are the agent's own, and `("collector", "mask")` is false where it was absent.
        A policy whose agents were all absent throughout is left out.
        """
        parts = self._parts(batch, self._shown_to_critics(batch), self._shown_to_critics(batch["next"]))
        pairs = zip(self._titles, parts, strict=True)
        return {title: part for title, part in pairs if part["collector", "mask"].any()}

    def acting(self, envs: int, gpu: GpuOptions = GpuOptions()) -> Actor:
        return TeamActing(self, envs, gpu)

    def acting_on_device(self, envs: int, gpu: GpuOptions = GpuOptions()) -> DeviceActor:
        raise InputError("--collector device cannot step an env with several agents. Choose another.")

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
        normalizers = [moments for own in self._members for moments in own.model._normalizers()]
        for moments, sums in zip(normalizers, statistics, strict=True):
            if sums[-1]:
                moments.add(sums)

    def metrics(self) -> dict[str, Tensor]:
        found = ((title, model.metrics()) for title, model in self.policies.items())
        return {f"{name}_{title}": value for title, own in found for name, value in own.items()}

    def describe(self) -> dict[str, Any]:
        own = {"kind": "team", "share": self._share, "central": self._central}
        return own | {"spaces": self.spaces.describe(), "architecture": to_stored(vars(self.architecture))}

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
        return torch.cat(outputs, 1).index_select(1, self.output_order), torch.cat(
            states, 1
        ) if states else None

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
        features = [
            own.by_env(cast(Any, own.model.network).encoder(own.rows(joint))) * shown[..., own.agents, None]
            for own in self._members
        ]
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
