"""From a config to a collector."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from tensordict import TensorDict

from toolkit.collect.inline import InlineCollector
from toolkit.collect.on_device import DeviceCollector
from toolkit.collect.protocol import Collector
from toolkit.collect.rollout import Assignment
from toolkit.collect.server import ServerCollector
from toolkit.collect.thread import ThreadCollector
from toolkit.collect.workers import WorkerCollector
from toolkit.config import AgentConfig, RunConfig
from toolkit.config.base import BaseConfig
from toolkit.config.groups import CollectorSettings, TeamSettings, WorkerSettings
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice, require_extra
from toolkit.models import Agent
from toolkit.parallel import Ranks
from toolkit.parallel.processes import Children, usable_cpus


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(RunConfig, WorkerSettings):
    """A `RunConfig` for a recipe with acting processes."""


@dataclass(frozen=True, kw_only=True)
class CollectorConfig(WorkerConfig, CollectorSettings):
    """A `RunConfig` for a recipe that lets the user choose a collector."""

    @property
    def acts_ahead(self) -> bool:
        """Whether the collector plays a batch with the weights from before the last update."""
        return self.collector in ("async", "ray", "torchrl")


@dataclass(frozen=True, kw_only=True)
class TeamConfig(CollectorConfig, TeamSettings):
    """A `CollectorConfig` for a recipe that trains a `Team` on a PettingZoo env."""


def make_collector(
    source: EnvSource,
    model: Agent,
    config: CollectorConfig | AgentConfig,
    ranks: Ranks | None = None,
    *,
    random_frames: int = 0,
) -> Collector:
    """The collector that `config` names. Each batch has shape (envs, steps).

    In batches that begin within the run's first `random_frames`, `action` is uniformly random.
    """
    ranks = ranks or Ranks()
    if config.collector == "torchrl":
        source.share_transforms()
    assignment = Assignment.for_learner(source, config, ranks, random_frames)
    if source.takes_tensors and config.collector != "device" and ranks.rank == 0:
        notice("This env works with tensors. --collector device would keep them from going through NumPy.")
    if config.collector == "inline":
        return InlineCollector(assignment, model, config.env_timeout)
    if config.collector == "device":
        return DeviceCollector(assignment, model, config.env_timeout)
    if config.collector == "ray":
        require_extra("--collector ray", "ray", "ray")
        from toolkit.collect.on_ray import RayWorkers

        return RayWorkers(assignment, model, config.workers, config.env_timeout)
    _require_shared_memory(source, config)
    if config.collector == "server":
        return ServerCollector(assignment, model, make_workers(config, ranks))
    lag, is_stock = int(config.collector != "sync"), config.collector == "torchrl"
    return WorkerCollector(assignment, model, make_workers(config, ranks), lag, is_stock)


def episode_collector(
    source: EnvSource, model: Agent, config: BaseConfig, ranks: Ranks | None = None
) -> Collector:
    """Plays one whole episode in each env for a batch. `("collector", "mask")` is false on the padding."""
    if source.is_pooled:
        raise InputError(f"Whole episodes need each env alone, so leave out {source.pooled_by}.")
    return InlineCollector(
        Assignment.for_learner(source, config, ranks or Ranks()),
        model,
        config.env_timeout,
        whole_episodes=True,
    )


def replay_collector(
    source: EnvSource,
    model: Agent,
    config: BaseConfig,
    store: Callable[[TensorDict], object],
    threaded: bool,
) -> Collector:
    """Hands each batch to `store`, from a thread of its own if `threaded`."""
    assignment = Assignment.for_learner(source, config, Ranks())
    if threaded:
        return ThreadCollector(assignment, model, store, config.env_timeout)
    return InlineCollector(assignment, model, config.env_timeout, store)


def make_workers(config: WorkerConfig | AgentConfig, ranks: Ranks) -> Children:
    count = config.workers or max(1, min(config.envs, usable_cpus() // ranks.size))
    return Children(count, config.env_timeout, pin_from=ranks.rank * (count + 1) if config.pin_cpus else None)


def _require_shared_memory(source: EnvSource, config: CollectorConfig | AgentConfig) -> None:
    needed = config.envs * (1 if config.collector == "server" else config.steps) * source.spaces.frame_bytes
    if os.path.isdir("/dev/shm") and needed > (free := shutil.disk_usage("/dev/shm").free):
        raise InputError(
            f"Workers need {needed / 2**20:,.0f} MiB of /dev/shm, which has {free / 2**20:,.0f} MiB free. "
            "Enlarge it (Docker's --shm-size), lower --envs or --steps, or use --collector inline."
        )
