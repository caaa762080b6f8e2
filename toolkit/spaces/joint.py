"""The spaces of an env with several agents, as those of one env that takes all their actions at once."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from toolkit.errors import InputError
from toolkit.spaces.described import describe_space, rebuild_space
from toolkit.spaces.layout import MASK, Spaces

TEAM = "team"
# Each has an entry for each agent. The last three tell of the step that led to the observation.
PRESENT, REWARDS, TERMINATED, TRUNCATED = (
    f"observation/{TEAM}/{name}" for name in ("present", "rewards", "terminated", "truncated")
)
STATE = (TEAM, "state")


class TeamSpaces(Spaces):
    """An observation has each agent's under its name, and the team's own entries. So has an action.

    Collectors, evaluation and resume therefore need not know of agents. `ids` are the env's keys for them.
    """

    def __init__(self, agents: Mapping[Any, Spaces], state: spaces.Space | None) -> None:
        self.ids = {str(agent): agent for agent in agents}
        self.agents = {str(agent): own for agent, own in agents.items()}
        self.state = state
        if TEAM in self.agents or len(self.agents) < len(agents):
            raise InputError(f"Agents need names that differ as text, and none may be {TEAM!r}. Rename them.")
        flags = spaces.MultiBinary(len(agents))
        team: dict[str, Any] = {"present": flags, "terminated": flags, "truncated": flags}
        team |= {"rewards": spaces.Box(-np.inf, np.inf, (len(agents),))}
        team |= {} if state is None else {"state": state}
        observed = [(name, own.observation_space) for name, own in self.agents.items()]
        ignored = [f"{name}/{key}" for name, own in self.agents.items() for key in own._ignore_keys]
        ignored += [f"{name}/{MASK}" for name, own in self.agents.items() if own.mask_in_observation]
        super().__init__(
            spaces.Dict([*observed, (TEAM, spaces.Dict(team))]),
            spaces.Dict([(name, own.action_space) for name, own in self.agents.items()]),
            ignored,
            masked=any(own.masked for own in self.agents.values()),
        )
        self.groups = groups_of(self.agents)
        """The names of the agents that have the same spaces, under what their names have in common."""

    def joined(self, observations: Mapping[str, Any], **team: Any) -> dict[str, Any]:
        """One observation from those of some agents, who are `present` unless `team` says otherwise."""
        zeros = np.zeros(len(self.agents), np.float32)
        own = dict.fromkeys(("rewards", "terminated", "truncated"), zeros)
        own["present"] = np.array([name in observations for name in self.agents], np.float32)
        blanks = {name: blank(each) for name, each in self.agents.items() if name not in observations}
        return {**observations, **blanks, TEAM: own | team}

    def describe(self) -> dict[str, Any]:
        agents = [[self.ids[name], own.describe()] for name, own in self.agents.items()]
        state = None if self.state is None else describe_space(self.state)
        return super().describe() | {"agents": agents, "state": state}

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "TeamSpaces":
        agents = {agent: Spaces.from_description(own) for agent, own in data["agents"]}
        return cls(agents, data["state"] and rebuild_space(data["state"]))


def blank(own: Spaces) -> Any:
    """What stands in for an absent agent's observation."""
    arrays, whole = own.empty_observations(), dict[Any, Any]()
    for leaf in own.leaves:
        *parents, last = ("", *leaf.path)
        place = whole
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = arrays[leaf.key]
    return whole[""]


def groups_of(agents: Mapping[str, Spaces]) -> dict[str, list[str]]:
    def both(name: str) -> tuple[Any, Any]:
        return agents[name].observation_space, agents[name].action_space

    found: list[list[str]] = []
    for name in agents:
        if group := next((group for group in found if both(group[0]) == both(name)), None):
            group.append(name)
        else:
            found.append([name])
    stems = [dict.fromkeys(map(stem, group)) for group in found]
    titles = ["+".join(own) for own in stems]
    if len(set(titles)) < len(titles):
        titles = [group[0] for group in found]
    return dict(zip(titles, found, strict=True))


def stem(name: str) -> str:
    """An agent's name without its number."""
    return re.sub(r"[\W_]*\d+$", "", name) or "agent"
