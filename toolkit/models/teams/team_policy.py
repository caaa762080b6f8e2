"""A trained team as a user deploys it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from toolkit.errors import InputError
from toolkit.models.policy import Policy
from toolkit.models.teams.team import Team
from toolkit.spaces import MASK
from toolkit.spaces.joint import STATE

_ByAgent = Mapping[Any, Any]


class TeamPolicy(Policy):
    """Takes a dict of observations by agent, and answers for those agents. The others are absent."""

    def __init__(self, model: Team, seed: int | None = None) -> None:
        super().__init__(model, seed)
        self._spaces = spaces = model.spaces
        self.observation_space = Dict(
            [(spaces.ids[name], x.observation_space) for name, x in spaces.agents.items()]
        )
        self.action_space = Dict(
            [(spaces.ids[name], own.action_space) for name, own in spaces.agents.items()]
        )

    def act(
        self, observation: _ByAgent, mask: _ByAgent | None = None, sample: bool = False
    ) -> dict[Any, Any]:
        """`mask` has one for each agent that needs it, where it is not in the observation."""
        joint, masks = self._joined(observation, mask)
        return self._answer(observation, super().act(joint, masks, sample))

    def act_batch(
        self, observations: Sequence[_ByAgent], masks: Sequence[_ByAgent] | None = None, sample: bool = False
    ) -> list[dict[Any, Any]]:
        """A dict of actions for each env's dict of observations."""
        if isinstance(observations, Mapping) or (masks is not None and len(masks) != len(observations)):
            raise InputError(
                "act_batch takes a list with a dict of observations, and any masks, for each env."
            )
        if not len(observations):
            return []
        pairs = zip(observations, [None] * len(observations) if masks is None else masks, strict=True)
        joints, rows = zip(*(self._joined(own, mask) for own, mask in pairs), strict=True)
        is_masked = any(row is not None for row in rows)
        actions = super().act_batch(list(joints), [row or {} for row in rows] if is_masked else None, sample)
        return [self._answer(own, chosen) for own, chosen in zip(observations, actions, strict=True)]

    def probabilities(self, observation: _ByAgent, mask: _ByAgent | None = None) -> Any:
        """For each agent, the chance of each discrete action."""
        row = super().probabilities(*self._joined(observation, mask))
        edges = np.cumsum([sum(own.choices) for own in self._spaces.agents.values()])[:-1]
        return self._answer(observation, dict(zip(self._spaces.agents, np.split(row, edges), strict=True)))

    def value(self, observation: _ByAgent, state: Any = None) -> Any:
        """Each agent's expected return. A central critic that was trained on the env's `state()` needs it."""
        needs_state = any(leaf.path[:2] == STATE for leaf in self._spaces.leaves)
        if needs_state and state is None:
            raise InputError("This team's critic reads the env's state. Pass state=env.state() too.")
        joint = self._spaces.joined(self._by_name(observation), state=state)
        values = self._output("value", self._inputs(joint, None, self._spaces.leaves, needs_mask=False))
        return self._answer(observation, dict(zip(self._spaces.agents, values[0].tolist(), strict=True)))

    def _by_name(self, observations: Any) -> dict[str, Any]:
        """Keys that are no agent's are left out, as PettingZoo allows an env to give them."""
        ids = self._spaces.ids
        is_table = isinstance(observations, Mapping)
        named = {
            name: observations[agent] for name, agent in ids.items() if is_table and agent in observations
        }
        if not named and not (is_table and not observations):
            raise InputError(
                f"This policy takes a dict by agent, with some of: {', '.join(map(repr, ids.values()))}."
            )
        return named

    def _joined(self, observations: _ByAgent, given: _ByAgent | None) -> tuple[dict[str, Any], dict | None]:
        named, masks = self._by_name(observations), {} if given is None else self._by_name(given)
        for name, observation in named.items():
            own = self._spaces.agents[name]
            if masks.get(name) is None and own.masked and own.mask_in_observation:
                if not isinstance(observation, Mapping) or MASK not in observation:
                    raise InputError(
                        f"The observation of {name} has no {MASK}. Add it, or pass the mask beside it."
                    )
                masks[name] = observation[MASK]
            if (
                masks.get(name) is not None
                and own.choices
                and not own.allows_an_action(own.mask_row(masks[name]))
            ):
                raise InputError(f"The mask of {name} allows no action. If it has finished, leave it out.")
        kept = {name: mask for name, mask in masks.items() if name in named}
        return self._spaces.joined(named), kept or None

    def _answer(self, observations: _ByAgent, by_name: Mapping[str, Any]) -> dict[Any, Any]:
        return {agent: by_name[name] for name, agent in self._spaces.ids.items() if agent in observations}
