"""A PettingZoo env as one Gymnasium env, laid out as `TeamSpaces` says.

TorchRL's `PettingZooWrapper` ends an episode at the first death, fails on agents that join late, sends the
actions of dead ones, and marks absent ones as both terminated and truncated.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from toolkit.envs.adapters.conforming import as_numpy, takes
from toolkit.envs.adapters.plain import space_like
from toolkit.envs.info_numbers import as_number, entries
from toolkit.errors import InputError, suggest
from toolkit.spaces import MASK, Spaces
from toolkit.spaces.joint import TeamSpaces
from toolkit.spaces.layout import has_key

_MOST_AGENTS = 1_000


def has_agents(env: Any) -> bool:
    is_pettingzoo = any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__)
    takes_an_agent = callable(getattr(env, "observation_space", None))
    return is_pettingzoo or (takes_an_agent and hasattr(env, "possible_agents"))


class FromPettingZoo(gymnasium.Env):
    """Its rewards sum to the mean return of the agents that took part, and it ends when none is left.

    `spaces` are those that an earlier copy found. Without them, the env is reset to find them.
    """

    def __init__(
        self, env: Any, spaces: TeamSpaces | None, ignore_keys: Sequence[str], reads_state: bool, trains: bool
    ) -> None:
        self._env, self._trains = _parallel(env), trains
        self.spaces = spaces or _spaces_of(self._env, ignore_keys, reads_state)
        self.observation_space, self.action_space = self.spaces.observation_space, self.spaces.action_space
        self.metadata = {"render_modes": []} | dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        ids = self.spaces.ids
        self._names = {agent: name for name, agent in ids.items()}
        self._groups = {title: [ids[name] for name in own] for title, own in self.spaces.groups.items()}

    def __getattr__(self, name: str) -> Any:
        """So that `use_for_evaluation` and the like are found."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(getattr(self._env, "unwrapped", self._env), name)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        # Each episode has a seed, so that a resume can play it again whatever generator the env keeps.
        observations, infos = _first(self._env, int(self.np_random.integers(2**31)))
        self._returns, self._score = dict.fromkeys(self._names, 0.0), 0.0
        # Sets of agents, because NumPy's calls on a few flags cost a tenth of a small env's step.
        self._present, self._took_part = self._live(), self._live()
        if not self._present:
            raise InputError("The env's `agents` is empty after reset(). List those that act first in it.")
        return self._observation(observations, self._present), self._info(observations, infos)

    def step(self, action: Mapping[str, Any]) -> tuple[Any, float, bool, bool, dict]:
        acted = self._present
        result = self._env.step({agent: action[self._names[agent]] for agent in self._among(acted)})
        if not (isinstance(result, tuple) and len(result) == 5 and all(map(_is_table, result))):
            raise InputError(
                "step() must return five dicts by agent: observations, rewards, terminations, truncations "
                "and infos."
            )
        observations, paid, *ends, infos = result
        rewards = [checked_reward(agent, paid.get(agent, 0.0)) for agent in self._names]
        terminated, truncated = ({agent for agent in self._names if own.get(agent)} for own in ends)
        self._present = self._live() - terminated - truncated
        truncated &= acted - terminated
        terminated = acted - self._present - truncated  # also one that leaves with neither flag
        for agent, reward in zip(self._names, rewards, strict=True):
            self._returns[agent] += reward
            if reward and self._trains and agent not in acted and agent in self._took_part:
                raise InputError(
                    f"{agent} was paid {reward:g} after it had left, so no action of its could be credited. "
                    "Keep it in the env's agents, and ignore its actions, until it has had its last reward."
                )
        self._took_part |= self._present
        before, self._score = self._score, self._mean_return(self._among(self._took_part))
        signals = {"terminated": self._flags(terminated), "truncated": self._flags(truncated)}
        observation = self._observation(observations, self._present | truncated, rewards=rewards, **signals)
        is_over, is_cut = not self._present, bool(truncated)
        info = self._info(observations, infos)
        return observation, self._score - before, is_over and not is_cut, is_over and is_cut, info

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()

    def _among(self, agents: set[Any]) -> list[Any]:
        """In the env's order, which a set does not keep."""
        return [agent for agent in self._names if agent in agents]

    def _flags(self, agents: set[Any]) -> list[bool]:
        return [agent in agents for agent in self._names]

    def _mean_return(self, agents: list[Any]) -> float:
        return sum(self._returns[agent] for agent in agents) / len(agents)

    def _live(self) -> set[Any]:
        live = set(self._env.agents)
        if unknown := live - self._names.keys():
            raise InputError(
                f"The agent {unknown.pop()!r} is not in the env's possible_agents. Add it there."
            )
        return live

    def _observation(self, observations: Mapping[Any, Any], shown: set[Any], **team: Any) -> dict[str, Any]:
        try:
            own = {self._names[agent]: as_numpy(observations[agent]) for agent in self._among(shown)}
        except KeyError as agent:
            raise InputError(
                f"The env gave no observation for {agent}, which acts or was just cut."
            ) from None
        if self.spaces.state is not None:
            try:
                self._state = as_numpy(self._env.state())
            except Exception as error:
                if self._present:  # some envs have none once all agents are gone
                    raise InputError(
                        f"The env's state() failed ({error!r}). --critic local does not call it."
                    ) from error
            team["state"] = self._state
        return self.spaces.joined(own, present=self._flags(self._present), **team)

    def _info(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[str, Any]:
        """The agents' numbers as means, and each group's return so far: a time limit may end any step."""
        numbers = defaultdict(list)
        for own in (infos.get(agent) for agent in self._names):
            for name, value in entries(own) if own else ():
                if name != MASK and (number := as_number(as_numpy(value))) is not None:
                    numbers[name].append(number)
        info: dict[str, Any] = {name: sum(own) / len(own) for name, own in numbers.items()}
        for title, group in self._groups.items():
            if agents := [agent for agent in group if agent in self._took_part]:
                info[f"return_{title}"] = self._mean_return(agents)
        masks = {}
        for agent in self._among(self._present):
            own = self.spaces.agents[name := self._names[agent]]
            mask = (observations[agent] if own.mask_in_observation else infos.get(agent) or {}).get(MASK)
            if mask is not None and own.choices:
                if not own.masked:
                    raise InputError(
                        f"{name} gave an action mask, and no agent did at reset(). Give one there."
                    )
                masks[name] = own.mask_row(as_numpy(mask))
                if not own.allows_an_action(masks[name]):
                    raise RuntimeError(f"The mask of {name} allows no action.")
        return info | {MASK: masks} if self.spaces.masked else info


def checked_reward(agent: Any, paid: Any) -> float:
    reward = paid if isinstance(paid, float) else as_number(as_numpy(paid))
    if reward is None or not math.isfinite(reward):
        raise FloatingPointError(f"The reward of {agent} is {paid!r}, and not one finite number.")
    return float(reward)


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping)


def _parallel(env: Any) -> Any:
    if not hasattr(env, "agent_iter"):
        return env
    from pettingzoo.utils import aec_to_parallel

    return aec_to_parallel(env)


def _first(env: Any, seed: int) -> tuple[Mapping[Any, Any], Mapping[Any, Any]]:
    result = env.reset(seed=seed) if takes(env.reset, "seed") else env.reset()
    if not (isinstance(result, tuple) and len(result) == 2 and all(map(_is_table, result))):
        raise InputError("reset() must return two dicts by agent: observations and infos.")
    return result


def _spaces_of(env: Any, ignore_keys: Sequence[str], reads_state: bool) -> TeamSpaces:
    _possible_agents(env)
    agents = agent_spaces(env, _first(env, 0)[1], ignore_keys)
    return TeamSpaces(agents, _state_space(env) if reads_state else None)


def _possible_agents(env: Any) -> list[Any]:
    ids = [x.item() if isinstance(x, np.generic) else x for x in getattr(env, "possible_agents", ())]
    if not 0 < len(ids) <= _MOST_AGENTS:
        raise InputError(
            f"The env lists {len(ids):,} possible_agents. List all that may appear, {_MOST_AGENTS:,} at most."
        )
    return ids


def agent_spaces(env: Any, infos: Mapping[Any, Any], ignore_keys: Sequence[str]) -> dict[Any, Spaces]:
    """`infos` are those of a reset."""
    ids = _possible_agents(env)
    masked = any(MASK in (infos.get(agent) or {}) for agent in ids)
    observed = {agent: env.observation_space(agent) for agent in ids}
    ignored = {agent: [key for key in ignore_keys if has_key(observed[agent], key)] for agent in ids}
    for key in set(ignore_keys).difference(*ignored.values()):
        names = [str(name) for own in observed.values() if isinstance(own, Mapping) for name in own]
        raise InputError(f"--ignore-keys: no agent's observation has a key {key!r}.{suggest(key, names)}")
    return {agent: Spaces(observed[agent], env.action_space(agent), ignored[agent], masked) for agent in ids}


def _state_space(env: Any) -> gymnasium.Space | None:
    if not callable(getattr(getattr(env, "unwrapped", env), "state", lambda: None)):
        return None  # it keeps its own data under that name
    try:
        state = as_numpy(env.state())
    except (NotImplementedError, AttributeError):
        return None
    declared = getattr(env, "state_space", None)
    return None if state is None else declared if isinstance(declared, gymnasium.Space) else space_like(state)
