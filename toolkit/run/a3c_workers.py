"""A3C's workers, which each learn for themselves and write into one shared model without a lock."""

import copy
import multiprocessing.util
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from toolkit.collect import Collected, WorkerConfig
from toolkit.collect.assignment import Assignment
from toolkit.collect.choice import make_children
from toolkit.collect.protocol import frames_in
from toolkit.collect.rollout import Rollout
from toolkit.envs import EnvSource
from toolkit.envs.batch import Episode
from toolkit.learn import Learner
from toolkit.models import Agent
from toolkit.parallel import Ranks, forkserver
from toolkit.parallel.processes import Link
from toolkit.run.metrics import Metrics
from toolkit.run.signs import signs_of


class _Report(NamedTuple):
    episodes: list[Episode]
    metrics: dict[str, float]
    statistics: list[np.ndarray]
    compiled: bool


class HogwildWorker:
    """One worker's view of the run. `model` is its own copy."""

    def __init__(
        self,
        link: Link,
        assignment: Assignment,
        model: Agent,
        shared: dict[str, Tensor],
        counts: Any,
        budget: int,
    ) -> None:
        self.model: Any = model
        self._link, self._assignment, self._shared, self._budget = link, assignment, shared, budget
        self._counts = counts.numpy()  # (frames, updates) for each worker, which alone writes its row
        self._metrics = Metrics()

    @property
    def frames(self) -> int:
        """How many all workers together have played."""
        return self._assignment.frames_done + int(self._counts[:, 0].sum())

    @property
    def progress(self) -> float:
        """The share of the budget that all workers together have spent."""
        return min(1.0, self.frames / self._budget)

    def log(self, metrics: Mapping[str, Any] | None = None, **named: Any) -> None:
        self._metrics.add({**(metrics or {}), **named})

    def batches(self, learner: Learner) -> Iterator[TensorDict]:
        """Copy the shared weights and roll out, over and over. `learner.apply` now steps the shared model."""
        _step_shared(learner, self._shared)
        envs = self._assignment.make_envs()
        multiprocessing.util.Finalize(None, envs.close, exitpriority=100)  # `work` may be left in mid-batch
        rollout = Rollout(envs, self._assignment, self.model)
        statistics: list[Tensor] = []
        # Until the first merge a worker scales by what it has seen itself, and not by the env's raw units.
        # Its reports must still be relative to the main process's statistics.
        counter = self.model if self._assignment.frames_done else copy.deepcopy(self.model)
        try:
            while True:
                while self.progress == 1 or self._link.poll():
                    if isinstance(message := self._link.receive(), dict):
                        envs.set_attributes(message)
                        continue
                    self._pause(rollout.envs.take_episodes(), statistics, learner.compiled)
                    statistics, counter = [], self.model
                version = int(self._counts[:, 1].sum())
                learner.optimizer.tensors["weights"].copy_(self._shared["weights"])
                batch = rollout.play(version, self._link.beat).to(self.model.device)
                sums = counter.statistics(batch)
                statistics = [a + b for a, b in zip(statistics, sums, strict=True)] if statistics else sums
                if counter is not self.model:
                    self.model.add_statistics(self.model.statistics(batch))
                self.log(signs_of(batch, self.model.spaces))
                yield batch
                self.log(policy_lag=self._counts[:, 1].sum() - version)
                self._counts[self._link.index] += (frames_in(batch), 1)
        finally:
            rollout.envs.close()

    def _pause(self, episodes: list[Episode], statistics: list[Tensor], compiled: bool) -> None:
        metrics = self._metrics.take_means()
        del metrics["episodes"]
        self._link.send(_Report(episodes, metrics, [sums.numpy(force=True) for sums in statistics], compiled))
        for buffer, values in zip(self.model.buffers(), self._link.receive(), strict=True):
            buffer.copy_(torch.from_numpy(values))


class Hogwild:
    """Runs `work(worker, config)` in each worker. To a `Run`, it is a collector whose batches are empty.

    Every `log_every` frames the workers pause between updates, and `update_weights` copies the shared state
    into `model` and `learner` and lets them go on. So a checkpoint is consistent, and evaluation runs on a
    snapshot while training goes on.
    """

    def __init__(
        self,
        source: EnvSource,
        model: Agent,
        learner: Learner,
        config: WorkerConfig,
        work: Callable[[HogwildWorker, Any], None],
        share_optimizer: bool = True,
    ) -> None:
        forkserver.start()
        self._assignment = Assignment.for_learner(source, config, Ranks())
        self._model, self._learner, self._config, self._work = model, learner, config, work
        self._share_optimizer = share_optimizer
        self._children = make_children(config, Ranks())
        self._counts = torch.zeros(self._children.count, 2, dtype=torch.int64).share_memory_()

    def start(self, frames: int, positions: object = None) -> None:
        self._counts.zero_()
        self._counted = [0, 0]
        self._frames_left = self._config.frames - frames
        self._shared = _shared_copy(self._learner)
        model, jobs = copy.deepcopy(self._model).cpu(), []
        for index, share in enumerate(self._assignment.after(frames).split(len(self._counts))):
            shared = self._shared
            if index and not self._share_optimizer:  # checkpoints hold the first worker's statistics
                shared = _shared_copy(self._learner) | {"weights": shared["weights"]}
            job = cloudpickle.dumps((self._work, self._config, share, model, self._model.device))
            jobs.append((job, shared, self._counts))
        self._children.start(_work, jobs)

    def collect(self) -> Collected:
        due = min(self._counted[0] + max(1, self._config.log_every), self._frames_left)
        while self._counts[:, 0].sum() < due:
            self._children.require_health()
            time.sleep(0.02)
        self._children.broadcast("pause")
        self._reports: list[_Report] = []
        while len(self._reports) < len(self._counts):
            self._reports += [report for _, report in self._children.receive()]
        (frames_before, updates_before), self._counted = self._counted, self._counts.sum(0).tolist()
        means = Metrics()
        for report in self._reports:
            means.add(report.metrics)
        metrics = {name: mean for name, mean in means.take_means().items() if name != "episodes"}
        episodes = [episode for report in self._reports for episode in report.episodes]
        frames, updates = self._counted[0] - frames_before, self._counted[1] - updates_before
        return Collected(TensorDict({}, [0]), frames, episodes, metrics, updates)

    def update_weights(self) -> None:
        for name, shared in self._shared.items():
            self._learner.optimizer.tensors[name].copy_(shared)
        self._learner.is_compiled_elsewhere = any(report.compiled for report in self._reports)
        per_worker = (report.statistics for report in self._reports if report.statistics)
        totals = [
            torch.from_numpy(np.sum(sums, 0)).to(self._model.device) for sums in zip(*per_worker, strict=True)
        ]
        self._model.add_statistics(totals)
        self._children.broadcast([buffer.numpy(force=True) for buffer in self._model.buffers()])

    def set_env(self, values: Mapping[str, Any]) -> None:
        self._children.broadcast(dict(values))

    def close(self) -> None:
        self._children.close()


def _shared_copy(learner: Learner) -> dict[str, Tensor]:
    """The weights and the optimiser's statistics, in shared memory."""
    tensors = learner.optimizer.tensors
    return {
        name: tensors[name].to("cpu", copy=True).share_memory_() for name in tensors.keys() - {"lr", "active"}
    }


def _step_shared(learner: Learner, shared: Mapping[str, Tensor]) -> None:
    # The first call writes whole tensors back, which would undo other workers' steps. So it gets copies.
    learner.stepped.update(
        {name: own.to("cpu", copy=True) for name, own in learner.optimizer.tensors.items()}
    )
    learner.apply(torch.ones_like(learner.stepped["weights"]))
    learner.stepped.update(shared)


def _work(link: Link, job: bytes, shared: dict[str, Tensor], counts: Tensor) -> None:
    link.plays()
    work, config, assignment, model, device = cloudpickle.loads(job)
    work(HogwildWorker(link, assignment, model.to(device), shared, counts, config.frames), config)
