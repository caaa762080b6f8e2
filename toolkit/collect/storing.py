"""A collector whose batches also go into a replay memory."""

from collections.abc import Callable
from typing import Any, cast

from tensordict import TensorDict

from toolkit.collect.protocol import Collected, Collector
from toolkit.parallel import Ranks


class Storing:
    def __init__(self, collector: Collector, store: Callable[[TensorDict], object], ranks: Ranks) -> None:
        self._collector, self._store, self._ranks = collector, store, ranks

    def start(self, frames: int, positions: Any = None) -> None:
        self._collector.start(frames, positions)

    def update_weights(self) -> None:
        self._collector.update_weights()

    def set_env(self, values: Any) -> None:
        cast(Any, self._collector).set_env(values)

    def close(self) -> None:
        self._collector.close()

    def collect(self) -> Collected:
        collected = self._collector.collect()
        for batch in self._ranks.gather(collected.batch.cpu()):
            self._store(batch)
        return collected
