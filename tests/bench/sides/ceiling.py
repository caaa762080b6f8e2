"""Stepping the envs with random actions on one core, and nothing else."""

import time

import gymnasium
import numpy as np


def train(work, batches, envpool=False):
    envs = [gymnasium.make(work.env, disable_env_checker=True) for _ in range(work.envs)]
    actions = np.array([[env.action_space.sample() for env in envs] for _ in range(work.steps)])
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    if envpool:
        from envpool import make_gymnasium

        pool = make_gymnasium(work.env, num_envs=work.envs, num_threads=1)
        pool.reset()
    ends = []
    for _ in range(batches):
        for row in actions:
            if envpool:
                pool.step(row)
                continue
            for env, action in zip(envs, row, strict=True):
                if any(env.step(action)[2:4]):
                    env.reset()
        ends.append(time.time())
    return {"ends": ends}
