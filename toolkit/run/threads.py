"""A learner's threads. The number of torch's can change rounding, and that of the kernels' cannot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from toolkit.collect.choice import workers_beside_learner
from toolkit.config.base import BaseConfig
from toolkit.graphs import allow_threads
from toolkit.parallel import Ranks
from toolkit.parallel.processes import usable_cpus

_SHORT_WAIT = 0.1  # for a batch, as a share of the time spent learning from it


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Threads:
    """Every rank makes one, at the same time. `--threads` overrides what it would choose."""

    def __init__(self, config: BaseConfig, ranks: Ranks, device: torch.device) -> None:
        cores = ranks.gather(_cores_for_one_rank(config, ranks))[0] if device.type == "cpu" else 1
        self._most = config.threads or cores
        self._beside_workers = config.threads or max(1, cores - workers_beside_learner(config, ranks))
        # Torch's threads wait for the slowest, so on a busy machine two can take ten times as long as one.
        self._for_torch = config.threads or 1

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before = allow_threads(self._beside_workers)
        try:
            with torch_threads(self._for_torch):
                yield
        finally:
            allow_threads(before)

    def share_cores(self, waited: float, learned: float) -> None:
        """If a batch was ready about when the last was learnt, the workers have cores to spare."""
        allow_threads(self._most if waited < _SHORT_WAIT * learned else self._beside_workers)


def _cores_for_one_rank(config: BaseConfig, ranks: Ranks) -> int:
    """A sweep, torchrun and Ray each give a process its share in OMP_NUM_THREADS."""
    if getattr(config, "pin_cpus", False):
        return 1
    cores, share = max(1, usable_cpus() // ranks.size), os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(share))) if share.isdecimal() else cores
