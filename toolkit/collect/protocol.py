"""What a run needs from a collector."""

from typing import Any, NamedTuple, Protocol, cast

from tensordict import TensorDict

from toolkit.collect.positions import Positions
from toolkit.envs.batch import Episode


class Collected(NamedTuple):
    """One batch, with its frame count, the episodes that ended in it, and numbers to log."""

    batch: TensorDict
    frames: int
    episodes: list[Episode]
    metrics: dict[str, float]
    batches: int = 1
    positions: Positions | None = None  # where the envs now stand, if `start` could put them back there
    restored: bool = False  # whether `start` did put them back


class Collector(Protocol):
    """For `run.set_env`, it also has `set_env(values)`, which sets attributes of the envs that are open."""

    def start(self, frames: int, positions: Positions | None = None) -> None:
        """Start the envs, for a run that has `frames` behind it.

        The model now holds its first weights. After `close`, this starts the envs again.
        """

    def collect(self) -> Collected:
        """Wait for the next batch."""

    def update_weights(self) -> None:
        """Let the actors have the model's present weights. Call once after each batch."""

    def close(self) -> None:
        """End the envs and any processes. It is safe at any point after `start` is called."""


class Wrapping:
    """Base of a collector that does something with the batches of another."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def start(self, frames: int, positions: Positions | None = None) -> None:
        self._collector.start(frames, positions)

    def update_weights(self) -> None:
        self._collector.update_weights()

    def set_env(self, values: Any) -> None:
        cast(Any, self._collector).set_env(values)

    def close(self) -> None:
        self._collector.close()


def frames_in(batch: TensorDict) -> int:
    played = batch.get(("collector", "mask"), None)
    return batch.numel() if played is None else int(played.sum())


def policy_lag(batch: TensorDict, version: int) -> float:
    """How many versions the weights that played it are behind `version`, on average."""
    versions, played = batch["policy_version"], batch.get(("collector", "mask"), None)
    if played is not None and played.any():
        versions = versions[played]
    return version - float(versions.double().mean())
