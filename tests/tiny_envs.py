"""Envs small enough to have a known answer."""

import contextlib
import os
import sys
import time

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text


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


class Everything(gymnasium.Env):
    """Two steps. An image and a vector are shown at the first, and are answered at the second.

    The answer is a choice and a number: the image's bright half, and the vector's sign. The mask always
    forbids one wrong option, and taking it raises.
    """

    observation_space = Dict(
        image=Box(0, 255, (6, 6, 1), np.uint8),
        state=Dict(vector=Box(-1, 1, (2,))),
        note=Text(5),
        secret=Discrete(2),
    )
    action_space = Dict(pick=Discrete(3), push=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.sign, self.waited = (
            int(self.np_random.integers(2)),
            self.np_random.choice([-1, 1]),
            False,
        )
        return self.show(1), {"action_mask": np.array([1, 1, 0])}

    def show(self, strength):
        image = np.zeros((6, 6, 1), np.uint8)
        image[3 * self.side : 3 * self.side + 3] = 255 * strength
        vector = np.float32([self.sign * strength, 0])
        return {"image": image, "state": {"vector": vector}, "note": "hello", "secret": self.side}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["pick"] != 2
        over, self.waited = self.waited, True
        right = action["pick"] == self.side and action["push"][0] * self.sign > 0
        return (
            self.show(0),
            float(over and right),
            over,
            False,
            {"action_mask": np.array([not over] * 2 + [0])},
        )


class Awkward(Counter):
    """Does one of the things that real simulators do. With a `log`, it notes each opening and closing."""

    def __init__(self, does="nothing", at="step", after=20, log=None):
        super().__init__()
        self.does, self.at, self.left, self.log = does, at, after, log
        self.note("open")
        self.act("init")

    def note(self, event):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{event} {os.getpid()}-{id(self)}\n")

    def act(self, moment):
        if moment != self.at:
            return
        if self.does == "hang":
            time.sleep(3600)
        while self.does == "retry":
            with contextlib.suppress(BaseException):
                time.sleep(1)
        if self.does == "hold the lock":
            sum(range(10**13))
        if self.does == "exit":
            sys.exit()
        if self.does == "chdir":
            os.chdir("simulator")
        if self.does == "print":
            print("from Python")
            os.write(1, b"from C\n")

    def reset(self, **options):
        self.act("reset")
        return super().reset(**options)

    def step(self, action):
        self.left -= 1
        if self.left < 0:
            self.act("step")
        return super().step(action)

    def close(self):
        self.note("close")
        if self.left < 0:
            self.act("close")


class Line(gymnasium.Env):
    """A goal env: walk to a place on a line, at -1 a step."""

    observation_space = Dict(achieved_goal=Box(-99, 99, (1,)), desired_goal=Box(-99, 99, (1,)))

    def __init__(self, continuous=False):
        self.action_space = Box(0, 1, (1,)) if continuous else Discrete(2)

    def show(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = 0, self.np_random.choice([-3, -2, 2, 3])
        return self.show(), {}

    def step(self, action):
        self.place += 1 if np.ravel(action)[0] > 0.5 else -1
        return self.show(), -float(self.place != self.goal), self.place == self.goal, False, {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(-1)

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


class Forbidden(gymnasium.Env):
    """One step. An image shows which of two actions pays, and a third is never allowed."""

    observation_space, action_space = Box(0, 255, (4, 4, 1), np.uint8), Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return np.full((4, 4, 1), 255 * self.side, np.uint8), {"action_mask": [0, 1, 1]}

    def step(self, action):
        assert action in (0, 1)
        return np.zeros((4, 4, 1), np.uint8), float(action == self.side) - 2, True, False, {}


class Shop(Counter):
    """Three days. It pays `price` a day, and reports its costs as a real simulator might."""

    def __init__(self, price=1.0, actions=None):
        super().__init__(actions=actions)
        self.price = price

    def step(self, action):
        shown, _, *ends, _ = super().step(action)
        info = {"costs": {"holding": np.array([self.count]), "fixed": 2}, "note": "open", "stock": np.ones(3)}
        info |= {"stockout": True} if self.count == 2 else {}
        return shown, self.price, *ends, info | {"price": self.price}


class TensorShops(gymnasium.vector.VectorEnv):
    """`Shop`s that take and give tensors alone, and pay the action too. Row n's episodes take 2 + n days."""

    single_observation_space, single_action_space = Counter.observation_space, Discrete(2)

    def __init__(self, num_envs, mode="SameStep", device="cpu"):
        self.num_envs, self.price, self.metadata = num_envs, 1.0, {"autoreset_mode": mode}
        self.days, self.lengths = (
            torch.zeros(num_envs, 1, device=device),
            2 + torch.arange(num_envs, device=device),
        )

    def reset(self, *, seed=None, options=None):
        self.days[options["reset_mask"] if options else ...] = 0
        return self.days, {}

    def step(self, actions):
        mode, was_over = self.metadata["autoreset_mode"], self.days[:, 0] == self.lengths
        self.days += 1
        self.days[was_over] = 0
        over, info = self.days[:, 0] == self.lengths, {"costs": {"holding": self.days[:, 0].clone()}}
        if mode == "SameStep":
            info["final_obs"] = self.days.clone()
            self.days[over] = 0
        return self.days, (self.price + actions.float()) * ~was_over, over & False, over, info


class Costly(gymnasium.Wrapper):
    """Gives any env a cost that depends on the action."""

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {**info, "cost": 1 + float(np.sum(action)) ** 2, "wear": abs(float(np.sum(action)))}
