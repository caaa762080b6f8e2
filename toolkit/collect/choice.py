"""The `--collector` flag."""

from dataclasses import dataclass
from typing import Literal

from toolkit.collect.inline import InlineCollector
from toolkit.collect.protocol import Collector
from toolkit.collect.rollout import Assignment
from toolkit.collect.workers import WorkerCollector
from toolkit.config import RunConfig, setting
from toolkit.envs import EnvSource
from toolkit.errors import InputError
from toolkit.models import ActorCritic
from toolkit.parallel import Ranks
from toolkit.parallel.processes import usable_cpus


@dataclass(frozen=True, kw_only=True)
class CollectorConfig(RunConfig):
    """Base of the configs of recipes that let the user choose a collector."""

    collector: Literal["async", "sync", "inline"] = setting(
        "async",
        "async: workers act while the learner trains. sync: they wait for it. inline: no workers.",
        changeable=True,
    )
    workers: int | None = setting(None, "Acting processes. By default one a core.", least=1, changeable=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.collector != "inline" and (self.workers or 0) > self.envs:
            raise InputError(f"--workers {self.workers} needs as many envs, but --envs is {self.envs}.")


def make_collector(
    source: EnvSource, model: ActorCritic, config: CollectorConfig, ranks: Ranks | None = None
) -> Collector:
    """The collector that `config` names. Each batch has shape (envs, steps)."""
    ranks = ranks or Ranks()
    assignment = Assignment.for_learner(source, config, ranks)
    if config.collector == "inline":
        return InlineCollector(assignment, model)
    workers = config.workers or max(1, min(config.envs, usable_cpus() // ranks.size))
    lag = 1 if config.collector == "async" else 0
    return WorkerCollector(assignment, model, workers, lag, config.env_timeout)
