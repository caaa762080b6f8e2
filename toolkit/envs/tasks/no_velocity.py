"""`toolkit/CartPoleNoVelocity-v0`: CartPole-v1 with its two velocities hidden."""

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


def cartpole(render_mode: str | None = None) -> gymnasium.Env:
    positions = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        CartPoleEnv(render_mode=render_mode), lambda o: o[::2], positions
    )
