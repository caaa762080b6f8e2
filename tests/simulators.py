"""Small stand-ins for simulators that need a card, in rsl_rl's form and Isaac Lab's."""

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict

LIMIT = 5


class World:
    """An env shows a cue, and its clock. It is paid for matching the cue, and ends early on an action over 2.

    Like the real ones, it writes each step into the same tensors.
    """

    def __init__(self, num_envs, device="cpu", gives_final=False):
        self.num_envs, self.device, self.gives_final = num_envs, device, gives_final
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.shown = {"policy": torch.zeros(num_envs, 2), "critic": torch.zeros(num_envs, 1)}
        self.extras = {}
        self.begin(torch.ones(num_envs, dtype=torch.bool))

    def begin(self, rows):
        self.episode_length_buf[rows] = 0
        self.shown["policy"][rows, 0] = torch.rand(int(rows.sum())) * 2 - 1
        self.show_clock()

    def show_clock(self):
        self.shown["policy"][:, 1] = self.shown["critic"][:, 0] = self.episode_length_buf

    def advance(self, actions):
        rewards = -(actions[:, 0] - self.shown["policy"][:, 0]).square()
        self.episode_length_buf += 1
        self.show_clock()
        fell, is_late = actions[:, 0] > 2, self.episode_length_buf >= LIMIT
        if (done := fell | is_late).any():
            self.extras["log"] = {"/mean/steps": self.episode_length_buf[done].float(), "level": 3}
            if self.gives_final:
                self.extras["final_obs"] = {name: group.clone() for name, group in self.shown.items()}
            self.begin(done)
        return rewards - 30 * fell, fell, is_late


class RslRl(World):
    num_actions = 1

    def get_observations(self):
        return TensorDict(self.shown, [self.num_envs])

    def step(self, actions):
        rewards, fell, is_late = self.advance(actions)
        if (fell | is_late).any():
            self.extras["time_outs"] = is_late & ~fell
        return self.get_observations(), rewards, (fell | is_late).long(), self.extras


class IsaacLab(World, gymnasium.Env):
    single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    is_open = False

    def __init__(self, num_envs, device="cpu", gives_final=False):
        if IsaacLab.is_open:
            raise RuntimeError("Simulation context already exists.")
        IsaacLab.is_open = True
        super().__init__(num_envs, device, gives_final)

    def reset(self, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.begin(torch.ones(self.num_envs, dtype=torch.bool))
        return self.shown, self.extras

    def step(self, actions):
        return self.shown, *self.advance(actions), self.extras

    def close(self):
        IsaacLab.is_open = False
