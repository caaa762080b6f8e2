"""RLtools' SAC, which is compiled for its env and sizes. What is not set here is its default."""

import time

import gymnasium
import numpy as np
import rltools


def learner(env, seed, wrap=lambda env: env, blas=True, **settings):
    def make():
        made = gymnasium.make(env)
        made.reset(seed=seed)
        return wrap(gymnasium.wrappers.RescaleAction(made, np.float32(-1), np.float32(1)))

    name = "_".join(map(str, ["bench", blas, *settings.values()]))  # each is compiled once
    module = rltools.SAC(make, enable_evaluation=False, enable_blas=blas, interface_name=name, **settings)
    return module.State(seed)


def train(work, batches, blas=True):
    sizes = {"ACTOR_BATCH_SIZE": work.minibatch, "CRITIC_BATCH_SIZE": work.minibatch}
    sizes |= {"ACTOR_HIDDEN_DIM": work.width, "CRITIC_HIDDEN_DIM": work.width, "STEP_LIMIT": 100_000}
    state, ends = learner(work.env, 1, blas=blas, **sizes), []
    for _ in range(work.minibatch):  # its warm-up
        state.step()
    for _ in range(batches):
        for _ in range(work.batch):
            state.step()
        ends.append(time.time())
    return {"ends": ends}
