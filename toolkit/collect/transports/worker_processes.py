"""Worker processes, on TorchRL's `MultiAsyncCollector`. All uses of its internals are here.

Upstream starts the workers and carries their batches, in shared memory. The rest of a part goes by pipe.
"""

import multiprocessing.util
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from queue import Empty
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiAsyncCollector

from toolkit.collect.rollout import as_batch
from toolkit.collect.stock import StockWorker
from toolkit.collect.worker import Job, Part, Worker
from toolkit.models import Agent
from toolkit.parallel import forkserver
from toolkit.parallel.processes import Children
from toolkit.parallel.weights import WeightVersions

_BEHIND_THE_LEARNER = 5  # it is one process, and all the workers wait for its weights


class Processes:
    """With `is_stock`, each plays with TorchRL's own loop."""

    device = torch.device("cpu")

    def __init__(self, children: Children, model: Agent, lag: int, is_stock: bool = False) -> None:
        forkserver.start()
        self.count, self._children, self._is_stock = children.count, children, is_stock
        self._weights = WeightVersions(model, slots=lag + 1)
        self._upstream: _Supervised | None = None

    def start(self, jobs: Sequence[Job]) -> None:
        self._children.open()
        common: dict[str, Any] = {"weights": self._weights, "transforms": None}
        if self._is_stock:
            transforms = jobs[0].assignment.source.transforms
            common["transforms"] = transforms.for_workers() if transforms else ({}, None)
        pairs = zip(jobs, self._children.links, strict=True)
        given = [{"job": cloudpickle.dumps(job), "link": link, **common} for job, link in pairs]
        with forkserver.launching():
            self._upstream = _Supervised(self._children, given)

    def send_weights(self, model: Agent, version: int) -> None:
        self._weights.write(model, version)

    def ask(self, version: int) -> None:
        self._children.broadcast(version)

    def receive(self) -> list[Part]:
        assert self._upstream is not None, "start() comes first"
        parts = []
        for shared, part in self._upstream.one_from_each():
            parts.append(part._replace(batch=shared if part.batch is None else as_batch(part.batch)))
        return parts

    def set_env(self, values: Mapping[str, Any]) -> None:
        self._children.broadcast(dict(values))

    def close(self) -> None:
        upstream, self._upstream = self._upstream, None
        self._children.close()
        if upstream is not None:
            threads = torch.get_num_threads()
            for pipe in upstream.pipes:
                pipe.close()
            upstream.shutdown(raise_on_error=False)
            torch.set_num_threads(threads)  # shutdown raises the count


class _Supervised(MultiAsyncCollector):
    """A `MultiAsyncCollector` that drops no part, and raises when a worker fails or hangs."""

    def __init__(self, children: Children, jobs: list[dict[str, Any]]) -> None:
        super().__init__(
            [dict] * len(jobs),  # `_InProcess` makes the real env, where its errors can be reported
            create_env_kwargs=jobs,
            collector_class=_InProcess,
            frames_per_batch=1,
            use_buffers=True,
            num_threads=torch.get_num_threads(),
        )
        children.watch(self.procs)
        self._children = children
        self._parts: list[deque[TensorDict]] = [deque() for _ in jobs]
        self._reports: list[deque[Part]] = [deque() for _ in jobs]
        self._announced = self._sender = 0
        self._arrivals: Iterator[TensorDict] = self.iterator()

    @property
    def _queue_len(self) -> int:
        # Upstream has room for one part, and a worker discards a part that has waited a second for room.
        return self.num_workers

    def one_from_each(self) -> list[tuple[TensorDict, Part]]:
        while not all(self._parts):
            try:
                part = next(self._arrivals)
            except (RuntimeError, ValueError):
                # Upstream may see a death first. It has no traceback, and fails if the others end slowly.
                self._children.raise_failure()
                raise
            self._parts[self._sender].append(part)
        while not all(self._reports):
            self._receive_reports()
        return [(p.popleft(), e.popleft()) for p, e in zip(self._parts, self._reports, strict=True)]

    def _receive_reports(self) -> None:
        for index, report in self._children.receive():
            self._reports[index].append(report)
            self._announced += 1

    def _get_from_queue(self, timeout: float | None = None) -> tuple[int, int, TensorDict]:
        # A worker sends its report just before its part. Waiting for that also watches its health.
        if not self._announced:
            self._receive_reports()
        try:
            self._sender, count, part = super()._get_from_queue(timeout)
        except Empty:
            self._children.raise_failure()
            raise
        self._announced -= 1
        return self._sender, count, part


class _InProcess(Collector):
    """Runs in each worker process."""

    def __init__(self, _: Any, *, create_env_kwargs: dict[str, Any], **unused: Any) -> None:
        self._given, self._link = create_env_kwargs, create_env_kwargs["link"]
        self._link.attach()
        self._link.plays()
        os.nice(_BEHIND_THE_LEARNER)
        self._use_buffers = self.closed = True

    def __iter__(self) -> Iterator[TensorDict]:
        # Set-up waits until here because upstream blocks, unwatched, on `__init__`.
        with self._link.reporting_errors():
            job, transforms = cloudpickle.loads(self._given["job"]), self._given["transforms"]
            worker = Worker(job) if transforms is None else StockWorker(job, *transforms)
            # It may be told to end while upstream's code runs, where no `finally` of ours would.
            multiprocessing.util.Finalize(None, worker.close, exitpriority=100)
            shared = None
            while True:
                version = self._link.receive_after_changes(worker.set_env)
                self._given["weights"].read(job.agent, version)
                part = worker.play(version, self._link.beat)
                batch, by_pipe = part.batch, None
                if job.whole_episodes:  # their shape changes, which shared memory's cannot
                    by_pipe = {key: column.numpy() for key, column in batch.items(True, True)}
                    batch = batch.select("env")[:, :1].clone()
                # Upstream moves the first batch to shared memory, and expects it to be refilled in place.
                shared = batch if shared is None else shared.update_(batch)
                self._link.send(part._replace(batch=by_pipe))
                yield shared
