"""Ways to collect batches, behind one small protocol."""

from toolkit.collect.choice import episode_collector, make_collector, replay_collector
from toolkit.collect.dataset import Decisions, Rounds
from toolkit.collect.game_config import GameConfig
from toolkit.collect.protocol import Collected, Collector
from toolkit.config.bases import CollectorConfig, TeamConfig, WorkerConfig
from toolkit.config.groups import CollectorName

__all__ = [
    "Collected",
    "Collector",
    "CollectorConfig",
    "CollectorName",
    "Decisions",
    "GameConfig",
    "Rounds",
    "TeamConfig",
    "WorkerConfig",
    "episode_collector",
    "make_collector",
    "replay_collector",
]
