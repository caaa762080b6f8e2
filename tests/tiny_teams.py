"""PettingZoo envs whose right answers are known."""

import functools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

NUMBER = Box(-np.inf, np.inf, (1,))


def number(value):
    return np.array([value], np.float32)


class Tiny(ParallelEnv):
    metadata = {"render_modes": []}  # noqa: RUF012
    render_mode = None

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(2)


class Relay(Tiny):
    """Four steps. runner_0 dies in the second, runner_1 is cut after the fourth, and runner_2 joins for the
    last two. Runner k sees 1000 + 10 k + the step, and is paid k + 1 a step."""

    possible_agents = ("runner_0", "runner_1", "runner_2")

    def __init__(self, flags_death=True):
        self.flags_death = flags_death

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["runner_0", "runner_1"]
        return self.shown(self.agents) | {"common": "no agent's"}, {agent: {} for agent in self.agents}

    def shown(self, agents):
        return {agent: number(1000 + 10 * int(agent[-1]) + self.time) for agent in agents}

    def step(self, actions):
        assert sorted(actions) == self.agents, "only live agents may act"
        self.time += 1
        told = self.agents + ["runner_2"] * (self.time == 2)
        rewards = {agent: (int(agent[-1]) + 1) * (agent in actions) for agent in told}
        dies = {agent: agent == "runner_0" and self.time == 2 for agent in told}
        cut = dict.fromkeys(told, self.time == 4)
        self.agents = [agent for agent in told if not (dies[agent] or cut[agent])]
        infos = {agent: {"number": int(agent[-1])} for agent in told}
        return self.shown(told), rewards, dies if self.flags_death else {}, cut, infos


class RelayWithState(Relay):
    def state(self):
        assert self.agents, "there is no state after the end"
        return number(self.time)


class Mixed(Tiny):
    """One step, in which each is paid up to 1 for answering its own coin. The pickers may never pick 2,
    which would pay 5, and the slider's best action is 20 or 30."""

    possible_agents = ("picker_0", "slider", "picker_1")

    def __init__(self, masks_in="info"):
        self.masks_in = masks_in

    def observation_space(self, agent):
        if agent == "slider":
            return NUMBER
        masks = {"action_mask": Box(0, 1, (3,), np.int8)} if self.masks_in == "observation" else {}
        return Dict({"coin": Discrete(2), **masks})

    def action_space(self, agent):
        return Box(5, 35, (1,)) if agent == "slider" else Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.coins = dict(zip(self.agents, np.random.default_rng(seed).integers(2, size=3), strict=True))
        return self.shown(np.array([1, 1, 0], np.int8))

    def shown(self, mask):
        given = {"action_mask": mask}
        in_observation, in_info = (
            given if self.masks_in == place else {} for place in ("observation", "info")
        )
        seen = {agent: {"coin": coin, **in_observation} for agent, coin in self.coins.items()}
        return seen | {"slider": number(self.coins["slider"])}, dict.fromkeys(seen, in_info) | {"slider": {}}

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        rewards = {
            x: 5 if actions[x] == 1 else float(actions[x] + 1 == self.coins[x]) for x in self.agents[::2]
        }
        rewards["slider"] = 1 - abs(actions["slider"][0] - 20 - 10 * self.coins["slider"]) / 10
        observations, infos = self.shown(np.zeros(3, np.int8))
        self.agents = []
        return observations, rewards, dict.fromkeys(rewards, True), dict.fromkeys(rewards, False), infos


class Secret(Tiny):
    """One step. Both see the same, and each is paid for playing its own number. If `told`, the first sees a
    coin instead, and the second is paid ten times that, whatever anyone does."""

    possible_agents = (0, 1)

    def __init__(self, told=False):
        self.told = told

    def reset(self, seed=None, options=None):
        self.agents, self.coin = [0, 1], np.random.default_rng(seed).integers(2) * self.told
        self.seen = {0: number(2 * self.coin - self.told), 1: number(0)}
        return self.seen, {0: {}, 1: {}}

    def step(self, actions):
        self.agents = []
        rewards = {0: 0, 1: 10 * self.coin} if self.told else {x: float(actions[x] == x) for x in actions}
        return self.seen, rewards, {0: True, 1: True}, {0: False, 1: False}, {0: {}, 1: {}}


class Recall(Tiny):
    """Each sees a cue only as it joins, and is paid two steps later for repeating it. The second joins at
    the second step."""

    possible_agents = ("early", "late")

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early"]
        self.cues = dict(
            zip(self.possible_agents, np.random.default_rng(seed).integers(2, size=2), strict=True)
        )
        return self.shown(self.agents), {"early": {}}

    def age(self, agent):
        return self.time - (agent == "late")

    def shown(self, agents):
        return {x: number((2 * self.cues[x] - 1) * (self.age(x) == 0)) for x in agents}

    def step(self, actions):
        self.time += 1
        told = self.agents + ["late"] * (self.time == 1)
        ends = {agent: self.age(agent) == 3 for agent in told}
        rewards = {agent: float(ends[agent] and actions[agent] == self.cues[agent]) for agent in told}
        self.agents = [agent for agent in told if not ends[agent]]
        return self.shown(told), rewards, ends, dict.fromkeys(told, False), {agent: {} for agent in told}


class Twice(Tiny):
    """Two agents, each in its own copy of a Gymnasium env."""

    possible_agents = ("one", "other")

    def __init__(self, env, **kwargs):
        make = functools.partial(gymnasium.make, env) if isinstance(env, str) else env
        self.envs = {agent: make(**kwargs) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.by_agent([env.reset(seed=seed + i) for i, env in enumerate(self.envs.values())])

    def step(self, actions):
        result = self.by_agent([self.envs[agent].step(actions[agent]) for agent in self.agents])
        self.agents = [agent for agent in self.agents if not (result[2][agent] or result[3][agent])]
        return result

    def by_agent(self, results):
        return tuple(dict(zip(self.agents, column, strict=True)) for column in zip(*results, strict=True))


def twice(env):
    return functools.partial(Twice, env)
