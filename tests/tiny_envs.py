"""Envs small enough to have a known answer."""

import os
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Counter(gymnasium.Env):
    """Shows 0, 1, 2, ... up to `length`, where it ends. It reuses its observation array, as some envs do."""

    observation_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, length=3, end="terminated", actions=None, offset=0.0):
        self.length, self.end, self.offset = length, end, offset
        self.action_space = actions or Discrete(2)
        self.shown = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        self.shown[0] = self.offset
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        self.shown[0] = self.offset + self.count
        over = self.count == self.length
        return (
            self.shown,
            1.0,
            over and self.end != "truncated",
            over and self.end != "terminated",
            {"depth": 7},
        )


class Faulty(Counter):
    """Goes wrong once it has taken `after` steps."""

    def __init__(self, fault, after=40):
        super().__init__()
        self.fault, self.left = fault, after

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.left -= 1
        if self.left < 0:
            if self.fault == "raise":
                raise KeyError("the simulator broke")
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "hang":
                time.sleep(3600)
            observation = observation * np.nan if self.fault == "observation" else observation
            reward = np.inf if self.fault == "reward" else reward
        return observation, reward, *rest


class Match(gymnasium.Env):
    """One step: repeat the sign that is shown. The best return is 1, and chance gets 0.5."""

    def __init__(self, continuous=False, offset=0.0):
        self.offset = offset
        self.observation_space = Box(offset - 1, offset + 1, (1,))
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.offset + self.sign]), {}

    def step(self, action):
        right = (np.ravel(action)[0] >= 0) == (self.sign > 0)
        return np.float32([self.offset]), float(right), True, False, {"success": bool(right)}


class Recall(Match):
    """Two steps: the sign is shown at the first, and must be given at the second."""

    def reset(self, *, seed=None, options=None):
        self.waited = False
        return super().reset(seed=seed)

    def step(self, action):
        if self.waited:
            return super().step(action)
        self.waited = True
        return np.float32([0]), 0.0, False, False, {}
