"""A collector whose batches also go into a replay memory."""

from collections.abc import Callable

from tensordict import TensorDict

from toolkit.collect.protocol import Collected, Collector, Wrapping
from toolkit.parallel import Ranks


class Storing(Wrapping):
    def __init__(self, collector: Collector, store: Callable[[TensorDict], object], ranks: Ranks) -> None:
        super().__init__(collector)
        self._store, self._ranks = store, ranks

    def collect(self) -> Collected:
        collected = self._collector.collect()
        for batch in self._ranks.gather(collected.batch.cpu()):
            self._store(batch)
        return collected
