"""Ways to collect batches, behind one small protocol."""

from toolkit.collect.choice import CollectorConfig, make_collector
from toolkit.collect.protocol import Collected, Collector

__all__ = ["Collected", "Collector", "CollectorConfig", "make_collector"]
