"""Turn-based games whose best play is known."""

import functools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv


class Game(AECEnv):
    """`rules` yields the mover's seat, what it sees and any mask, and is sent the move."""

    seats, moves, widths = 2, (2, 2, 2), (2, 2, 2)

    def __init__(self, render_mode=None):
        self.possible_agents = [f"seat_{seat}" for seat in range(self.seats)]
        self.metadata = {"render_modes": [], "perfect_information": isinstance(self, Nim)}
        self._spaces = {
            agent: (Box(-99, 99, (width,)), Discrete(moves))
            for agent, width, moves in zip(self.possible_agents, self.widths, self.moves, strict=False)
        }

    def observation_space(self, agent):
        return self._spaces[agent][0]

    def action_space(self, agent):
        return self._spaces[agent][1]

    def reset(self, seed=None, options=None):
        self.agents, self.random = self.possible_agents[:], np.random.default_rng(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.seen = {agent: np.zeros(self.observation_space(agent).shape or ()) for agent in self.agents}
        self._rules = self.rules()
        self._go_on(None)

    def observe(self, agent):
        return np.array(self.seen[agent], np.float32)

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        assert self.action_space(self.agent_selection).contains(action)
        self._cumulative_rewards[self.agent_selection] = 0
        self._clear_rewards()
        self._go_on(action)
        self._accumulate_rewards()
        self._deads_step_first()

    def pay(self, *rewards):
        self.rewards |= {agent: own for agent, own in zip(self.possible_agents, rewards, strict=True) if own}

    def _go_on(self, action):
        try:
            seat, seen, *mask = self._rules.send(action)
        except StopIteration:
            self.terminations = {agent: not self.truncations[agent] for agent in self.agents}
        else:
            agent = self.agent_selection = self.possible_agents[seat]
            self.seen[agent], self.infos[agent] = seen, {"action_mask": np.int8(mask[0])} if mask else {}


class Nim(Game):
    """Take one to three of up to seven stones, and the last wins. The best move leaves a multiple of 4."""

    moves, widths = (3, 3), (8, 8)

    def rules(self):
        stones, seat = int(self.random.integers(5, 8)), 1
        while stones:
            seat = 1 - seat
            stones -= 1 + (yield seat, np.eye(8)[stones], np.arange(3) < stones)
            assert stones >= 0
        self.pay(1 - 2 * seat, 2 * seat - 1)


class Pennies(Game):
    """The second cannot see the first's coin. Two heads pay double, so each shows heads 2 times in 5."""

    def rules(self):
        first, second = (yield 0, [1, 0]), (yield 1, [0, 1])
        paid = [[2, -1], [-1, 1]][first][second]
        self.pay(paid, -paid)


class Recall(Game):
    """Each is shown its own cue, and must give it back after the other has been shown another."""

    def rules(self):
        cues = self.random.integers(2, size=2)
        for seat in (0, 1):
            yield seat, np.eye(2)[cues[seat]]
        answers = (yield 0, [0, 0]), (yield 1, [0, 0])
        self.pay(*map(float, answers == cues))


class Trio(Game):
    """The first moves twice. The last has other spaces, and on its turn each is paid for its own moves."""

    seats, moves, widths = 3, (2, 2, 4), (2, 2, 3)

    def rules(self):
        moves = [(yield 0, [1, 0]), (yield 0, [0, 1]), (yield 1, [1, 1]), (yield 2, [1, 1, 1])]
        self.pay(float(moves[:2] == [1, 0]), float(moves[2] == 1), float(moves[3] == 3))


class LongWait(Game):
    """The first moves once, and is paid for that after 20 moves of the second."""

    def rules(self):
        first = yield 0, [1, 0]
        for _ in range(20):
            yield 1, [0, 1]
        self.pay(first, -first)


class Script(Game):
    """Whatever is played, seat 2 is put out on the turn of seat 1, and the other two are cut."""

    seats = 3

    def rules(self):
        yield 0, [1, 0]
        self.pay(1, 0, 0)
        yield 2, [2, 0]
        self.pay(2, 0, 10)
        yield 1, [3, 0]
        self.pay(4, 100, 20)
        self.terminations["seat_2"] = True
        yield 0, [4, 0]
        self.pay(8, 200, 0)
        self.seen |= {"seat_0": [5, 0], "seat_1": [6, 0]}
        self.truncations |= {"seat_0": True, "seat_1": True}


class InTurns(Game):
    """Two seats, each in its own copy of a Gymnasium env. A Box action is one of its bounds."""

    def __init__(self, env, **kwargs):
        super().__init__()
        make = functools.partial(gymnasium.make, env) if isinstance(env, str) else env
        self.envs = [make(**kwargs) for _ in range(2)]
        actions = self.envs[0].action_space
        self._moves = [actions.low, actions.high] if isinstance(actions, Box) else range(actions.n)
        self._spaces = dict.fromkeys(
            self.possible_agents, (self.envs[0].observation_space, Discrete(len(self._moves)))
        )

    def observe(self, agent):
        return self.seen[agent]

    def rules(self):
        seen = {seat: env.reset(seed=int(self.random.integers(999)))[0] for seat, env in enumerate(self.envs)}
        while seen:
            for seat in list(seen):
                seen[seat], reward, *ends, _ = self.envs[seat].step(self._moves[(yield seat, seen[seat])])
                self.pay(*(reward * (seat == own) for own in (0, 1)))
                if any(ends):
                    del seen[seat]


def in_turns(env):
    return functools.partial(InTurns, env)
