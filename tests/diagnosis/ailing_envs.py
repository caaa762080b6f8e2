"""Each env provokes one finding."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Small(gymnasium.Env):
    """A subclass gives `begin`, `see`, and `play(action)`, which returns the reward and whether it ended."""

    observation_space, action_space, limit = Box(-99, 99, (2,)), Discrete(2), 10

    def __init__(self, **options):
        vars(self).update(options)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue, self.place = 0, self.np_random.choice([-1, 1]), 0
        return np.array(self.see(), np.float32), {}

    def step(self, action):
        self.time += 1
        reward, has_ended = self.play(action)
        return np.array(self.see(), np.float32), reward, has_ended, self.time == self.limit, {}


class Echo(Small):
    """Pays for repeating the cue."""

    is_frozen, pay = False, 1.0

    def see(self):
        return [0 if self.is_frozen else self.cue, 0]

    def play(self, action):
        is_right, self.cue = action == (self.cue > 0), self.np_random.choice([-1, 1])
        return self.pay * is_right, False


class Ledge(Small):
    """Each step costs, and falling off either side costs less than staying."""

    bonus, fine, limit = 0.0, 5.0, 40

    def see(self):
        return [self.place, 0]

    def play(self, action):
        self.place += 2 * action - 1
        return (-self.fine, True) if abs(self.place) == 5 else (self.bonus - 1, False)


class SwitchedCorridor(Small):
    """Three places look the same, and in the middle one the actions swap."""

    limit = 60

    def see(self):
        return [self.place == 3, 0]

    def play(self, action):
        self.place = max(0, self.place + (1 if action != (self.place == 1) else -1))
        return -1.0, self.place == 3


class Aim(Small):
    action_space = Box(-1, 1, (1,))

    def see(self):
        return [self.cue, self.time]

    def play(self, action):
        return -abs(float(action[0]) - 0.3 * self.cue), False


class Lure(Small):
    """The first action takes a little now, or much at the end."""

    limit = 31

    def see(self):
        return [self.place, self.time]

    def play(self, action):
        if self.time == 1:
            self.place = action
        return {1: 0.05 * (not self.place), 30: float(self.place)}.get(self.time, 0.0), self.time == 30


class Lock(Small):
    """Action 0 takes a little and ends. Two others in the right order pay more, and a slip is fined."""

    action_space = Discrete(3)

    def see(self):
        return [self.time, 0]

    def play(self, action):
        if self.time == 1:
            return 0.5 * (action == 0), action != 1
        return 1.0 if action == 2 else -2.0, True


class Recall(Small):
    """The cue is shown once, and asked for later."""

    def see(self):
        return [self.cue * (self.time == 0), self.time]

    def play(self, action):
        return (self.time == 3) * float(self.cue * (2 * action - 1)), self.time == 3
