"""From a config to a collector."""

import os
import shutil
from collections.abc import Callable
from typing import Any

from tensordict import TensorDict

from toolkit.collect.assignment import Assignment
from toolkit.collect.inline import InlineCollector
from toolkit.collect.on_device import DeviceCollector
from toolkit.collect.protocol import Collector
from toolkit.collect.server import ServerCollector
from toolkit.collect.settling import Settling
from toolkit.collect.storing import Storing
from toolkit.collect.transports.thread import Thread
from toolkit.collect.transports.worker_processes import Processes
from toolkit.collect.workers import Transport, Workers
from toolkit.config.base import BaseConfig
from toolkit.config.bases import AgentConfig, CollectorConfig, WorkerConfig
from toolkit.config.groups import CollectorSettings
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice, require_extra
from toolkit.models import Agent, Players
from toolkit.parallel import Ranks
from toolkit.parallel.processes import Children, usable_cpus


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
    collector = _named_collector(source, model, config, ranks or Ranks(), random_frames)
    return Settling(collector, model.spaces) if isinstance(model, Players) else collector


def _named_collector(
    source: EnvSource, model: Agent, config: CollectorConfig | AgentConfig, ranks: Ranks, random_frames: int
) -> Collector:
    if config.collector == "torchrl":
        source.share_transforms()
    assignment = Assignment.for_learner(source, config, ranks, random_frames)
    if source.takes_tensors and config.collector != "device" and ranks.rank == 0:
        notice("This env works with tensors. --collector device would keep them from going through NumPy.")
    if config.collector == "inline":
        return InlineCollector(assignment, model, config.env_timeout)
    if config.collector == "device":
        return DeviceCollector(assignment, model, config.env_timeout)
    if config.collector != "ray":
        _require_shared_memory(source, config)
    if config.collector == "server":
        return ServerCollector(assignment, model, make_children(config, ranks))
    lag = 0 if config.collector == "sync" else 1
    return Workers(assignment, model, _transport(model, config, ranks, lag), lag)


def episode_collector(
    source: EnvSource, model: Agent, config: BaseConfig, ranks: Ranks | None = None
) -> Collector:
    """Plays one whole episode in each env for a batch. `("collector", "mask")` is false on the padding."""
    if source.pool:
        raise InputError(f"Whole episodes need each env alone, so leave out {source.pool.flag}.")
    ranks = ranks or Ranks()
    assignment = Assignment.for_learner(source, config, ranks)
    if not isinstance(config, CollectorSettings) or config.collector == "inline":
        return InlineCollector(assignment, model, config.env_timeout, whole_episodes=True)
    if config.collector not in ("sync", "ray"):
        raise InputError(
            f"--collector {config.collector} cannot play whole episodes with the newest weights. "
            "Use inline, sync or ray."
        )
    return Workers(assignment, model, _transport(model, config, ranks, lag=0), lag=0, whole_episodes=True)


def replay_collector(
    source: EnvSource,
    model: Agent,
    config: BaseConfig,
    store: Callable[[TensorDict], object],
    threaded: bool,
    ranks: Ranks | None = None,
) -> Collector:
    """Hands each batch to `store`, from a thread of its own if `threaded`.

    Otherwise it is the collector that `config` names. With `ranks`, `store` gets the batches of all.
    """
    ranks = ranks or Ranks()
    if not threaded and isinstance(config, CollectorConfig | AgentConfig):
        return Storing(make_collector(source, model, config, ranks), store, ranks)
    assignment = Assignment.for_learner(source, config, ranks)
    if not threaded:
        return Storing(InlineCollector(assignment, model, config.env_timeout), store, ranks)
    if ranks.size == 1:
        return Workers(assignment, model, Thread(model, store, config.env_timeout), lag=1)
    thread = Thread(
        model, lambda batch: None, config.env_timeout
    )  # only the main thread talks to other ranks
    return Storing(Workers(assignment, model, thread, lag=1), store, ranks)


def make_children(config: WorkerConfig | AgentConfig, ranks: Ranks) -> Children:
    count = _worker_count(config, ranks)
    return Children(count, config.env_timeout, pin_from=ranks.rank * (count + 1) if config.pin_cpus else None)


def workers_beside_learner(config: BaseConfig, ranks: Ranks) -> int:
    """How many processes or threads play while one rank learns."""
    collector = getattr(config, "collector", None)
    if collector in ("async", "torchrl", "server", "ray") and hasattr(config, "workers"):
        return _worker_count(config, ranks)
    return int(collector == "thread")


def _worker_count(config: Any, ranks: Ranks) -> int:
    return config.workers or max(1, min(config.envs, usable_cpus() // ranks.size))


def _transport(model: Agent, config: Any, ranks: Ranks, lag: int) -> Transport:
    if config.collector != "ray":
        return Processes(make_children(config, ranks), model, lag, is_stock=config.collector == "torchrl")
    require_extra("--collector ray", "ray", "ray")
    from toolkit.collect.transports.ray_actors import RayActors

    return RayActors(_worker_count(config, ranks), config.env_timeout)


def _require_shared_memory(source: EnvSource, config: CollectorConfig | AgentConfig) -> None:
    needed = config.envs * (1 if config.collector == "server" else config.steps) * source.spaces.frame_bytes
    if os.path.isdir("/dev/shm") and needed > (free := shutil.disk_usage("/dev/shm").free):
        raise InputError(
            f"Workers need {needed / 2**20:,.0f} MiB of /dev/shm, which has {free / 2**20:,.0f} MiB free. "
            "Enlarge it (Docker's --shm-size), lower --envs or --steps, or use --collector inline."
        )
