"""Stable-Baselines3's side of the speed benchmark. Prints the time at which each batch ended."""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from tests.bench.workloads import WORKLOADS


class Clock(BaseCallback):
    def __init__(self):
        super().__init__()
        self.times = []

    def _on_rollout_start(self):
        self.times.append(time.perf_counter())

    _on_training_end = _on_rollout_start

    def _on_step(self):
        return True


def main(env, frames, vector, threads):
    work = WORKLOADS[env]
    torch.set_num_threads(int(threads))
    envs = make_vec_env(
        env, work.envs, seed=1, vec_env_cls={"dummy": DummyVecEnv, "subproc": SubprocVecEnv}[vector]
    )
    # The rest are SB3's defaults, and the toolkit's with `--preset none --no-normalize`.
    settings = {"n_steps": work.steps, "batch_size": work.minibatch, "n_epochs": work.epochs}
    clock = Clock()
    PPO("MlpPolicy", envs, seed=1, device="cpu", **settings).learn(int(frames), callback=clock)
    envs.close()
    print(json.dumps(clock.times[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
