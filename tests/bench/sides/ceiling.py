"""The work that no library can leave out, and nothing else."""

import multiprocessing
import time

import gymnasium
import numpy as np

WIDE_PRODUCTS = 16  # in a SAC update: 4 for the actor, and 6 for each critic


def train(work, batches, cores=1, envpool=False, library=None):
    """With several cores, each takes an equal share of every batch."""
    if work.kind == "sac":
        return {"ends": _products(work, batches, cores)}
    context = multiprocessing.get_context("fork")
    ready, ends = context.Barrier(cores), context.Queue()
    arguments = (work._replace(steps=work.steps // cores), batches, envpool, ready, ends)
    processes = [context.Process(target=_step_envs, args=arguments) for _ in range(cores)]
    for process in processes:
        process.start()
    found = [ends.get() for _ in processes]
    for process in processes:
        process.join()
    return {"ends": np.mean(found, 0).tolist()}


def _products(work, batches, cores):
    import torch

    torch.set_num_threads(cores)
    left, right = torch.randn(cores, work.minibatch, work.width), torch.randn(cores, work.width, work.width)
    out, ends = torch.empty_like(left), []
    for _ in range(batches):
        for _ in range(work.batch * WIDE_PRODUCTS // cores):
            torch.bmm(left, right, out=out)
        ends.append(time.time())
    return ends


def _step_envs(work, batches, envpool, ready, results):
    """With random actions."""
    envs = [gymnasium.make(work.env, disable_env_checker=True) for _ in range(work.envs)]
    actions = np.array([[env.action_space.sample() for env in envs] for _ in range(work.steps)])
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    if envpool:
        from envpool import make_gymnasium

        pool = make_gymnasium(work.env, num_envs=work.envs, num_threads=1)
        pool.reset()
    ready.wait()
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
    results.put(ends)
