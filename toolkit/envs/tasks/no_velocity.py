"""CartPole-v1 and Pendulum-v1 with their velocities hidden, so that they need a memory."""

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv


def cartpole(render_mode: str | None = None) -> gymnasium.Env:
    positions = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        CartPoleEnv(render_mode=render_mode), lambda o: o[::2], positions
    )


def pendulum(render_mode: str | None = None) -> gymnasium.Env:
    angle = gymnasium.spaces.Box(-1, 1, (2,))
    return gymnasium.wrappers.TransformObservation(
        PendulumEnv(render_mode=render_mode), lambda o: o[:2], angle
    )
