"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    WEIGHTS = 0
    ENV = 1
    ACTIONS = 2
    EVALUATION = 3
    EVALUATION_ACTIONS = 4
    GLOBAL = 5
    REPLAY = 6


def derive_seed(seed: int, stream: Stream, *indices: int) -> int:
    """Hashed, because `seed + index` would give runs 0 and 1 the same envs, shifted by one."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *indices))
    return int(sequence.generate_state(1)[0] >> 1)  # some simulators take only 31 bits
