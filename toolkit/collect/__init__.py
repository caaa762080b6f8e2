"""Ways to collect batches, behind one small protocol."""

from toolkit.collect.choice import (
    CollectorConfig,
    CollectorName,
    WorkerConfig,
    episode_collector,
    make_collector,
    replay_collector,
)
from toolkit.collect.protocol import Collected, Collector

__all__ = [
    "Collected",
    "Collector",
    "CollectorConfig",
    "CollectorName",
    "WorkerConfig",
    "episode_collector",
    "make_collector",
    "replay_collector",
]
