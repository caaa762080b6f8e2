"""A short trial of an env with random legal actions, through the same code that training uses."""

import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from toolkit.envs import EnvSource
from toolkit.envs.info_numbers import Episode
from toolkit.envs.vector import make_batch
from toolkit.models.distribution import uniform_actions
from toolkit.parallel.isolation import env_code
from toolkit.parallel.watchdog import beat
from toolkit.spaces import MASK
from toolkit.spaces.game import SEAT


class Played(NamedTuple):
    envs: int
    steps: int
    seconds_a_frame: float
    was_paid: bool
    episodes: list[Episode]
    last_info: Mapping[str, Any]
    movers: set[int]  # the seats of a game that had a turn


def play_randomly(source: EnvSource, timeout: float, most_steps: int, most_seconds: float) -> Played:
    spaces, generator = source.spaces, np.random.default_rng(0)
    size = 2 if source.steps_as_one else 1  # with one row, many wrong shapes would pass
    steps, spent, was_paid = 0, 0.0, False
    movers: set[int] = set()
    with env_code("The env", timeout), closing(make_batch(source, range(size))) as envs:
        while steps < most_steps and spent < most_seconds:
            movers.update(envs.observations[SEAT].tolist() if source.game else ())
            masks = envs.observations[MASK] if spaces.masked else None
            actions, began = uniform_actions(spaces, generator, size, masks), time.perf_counter()
            was_paid |= bool(envs.step(actions).rewards[0])
            spent, steps = spent + time.perf_counter() - began, steps + 1
            beat()
        return Played(
            size, steps, spent / (size * steps), was_paid, envs.take_episodes(), envs.last_info, movers
        )
