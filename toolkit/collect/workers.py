"""Collection by worker processes, on TorchRL's `MultiAsyncCollector`. All uses of its internals are here.

Upstream starts the workers and carries their parts. Within a worker, the toolkit's `Rollout` plays, or with
`--collector torchrl` a stock `Collector`.

A batch is one part from each worker. A worker plays its part `n` with weights version `n - lag`, and waits
until that version exists. So `lag=1` overlaps acting with learning, `lag=0` is synchronous, and both repeat.
"""

import copy
import multiprocessing.util
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from queue import Empty
from typing import Any, NamedTuple

import cloudpickle
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiAsyncCollector

from toolkit.collect.positions import Positions
from toolkit.collect.protocol import Collected, frames_in
from toolkit.collect.rollout import Assignment, Rollout
from toolkit.collect.stock import StockPlay
from toolkit.envs.batch import Episode
from toolkit.models import Agent
from toolkit.parallel import forkserver
from toolkit.parallel.processes import Children
from toolkit.parallel.weights import WeightVersions


class _Report(NamedTuple):
    episodes: list[Episode]
    positions: Positions | None
    restored: bool


class WorkerCollector:
    def __init__(
        self, assignment: Assignment, model: Agent, children: Children, lag: int, is_stock: bool = False
    ) -> None:
        forkserver.start()
        self._assignment, self._model, self._lag = assignment, model, lag
        self._children, self._worker = children, _StockWorker if is_stock else _Worker
        self._weights = WeightVersions(model, slots=lag + 1)
        self._upstream: _Supervised | None = None

    def start(self, frames: int, positions: Positions | None = None) -> None:
        self._version = self._batches = 0
        self._children.open()
        shares = self._assignment.after(frames, positions).split(self._children.count)
        model = copy.deepcopy(self._model).cpu()
        self._weights.write(self._model, 0)
        common: dict[str, Any] = {"weights": self._weights}
        if self._worker is _StockWorker:
            transforms = self._assignment.source.transforms
            common["transforms"] = transforms.for_workers() if transforms else ({}, None)
        jobs = [
            {"job": cloudpickle.dumps((share, model, self._lag == 0)), "link": link, **common}
            for share, link in zip(shares, self._children.links, strict=True)
        ]
        with forkserver.launching():
            self._upstream = _Supervised(self._children, jobs, self._worker)
        for _ in range(self._lag + 1):
            self._children.broadcast(0)

    def collect(self) -> Collected:
        assert self._upstream is not None, "start() comes first"
        if self._version < self._batches:
            self.update_weights()  # the workers would otherwise wait for ever
        parts, reports = zip(*self._upstream.one_from_each(), strict=True)
        batch: TensorDict = parts[0] if len(parts) == 1 else torch.cat(parts)
        self._batches += 1
        lag = self._version - float(batch["policy_version"].double().mean())
        episodes = [episode for report in reports for episode in report.episodes]
        positions = {index: place for report in reports for index, place in (report.positions or {}).items()}
        restored = all(report.restored for report in reports)
        return Collected(batch, frames_in(batch), episodes, {"policy_lag": lag}, 1, positions, restored)

    def update_weights(self) -> None:
        if self._version < self._batches:  # a second call would overwrite a version that is in use
            self._version += 1
            self._weights.write(self._model, self._version)
            self._children.broadcast(self._version)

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

    def __init__(self, children: Children, jobs: list[dict[str, Any]], worker: type) -> None:
        super().__init__(
            [dict] * len(jobs),  # `_Worker` makes the real env, where its errors can be reported
            create_env_kwargs=jobs,
            collector_class=worker,
            frames_per_batch=1,
            use_buffers=True,
            num_threads=torch.get_num_threads(),
        )
        children.watch(self.procs)
        self._children = children
        self._parts: list[deque[TensorDict]] = [deque() for _ in jobs]
        self._reports: list[deque[_Report]] = [deque() for _ in jobs]
        self._announced = self._sender = 0
        self._arrivals: Iterator[TensorDict] = self.iterator()

    @property
    def _queue_len(self) -> int:
        # Upstream has room for one part, and a worker discards a part that has waited a second for room.
        return self.num_workers

    def one_from_each(self) -> list[tuple[TensorDict, _Report]]:
        while not all(self._parts):
            try:
                part = next(self._arrivals)
            except RuntimeError as error:
                if "process failed" in str(error):  # upstream saw it first, but has no traceback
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


def _close_at_exit(close: Callable[[], None]) -> None:
    """A worker may be told to end while upstream's code runs, where no `finally` of ours would."""
    multiprocessing.util.Finalize(None, close, exitpriority=100)


class _Worker(Collector):
    """Runs in each worker process. Upstream carries its parts, and `_play` makes them."""

    def __init__(self, _: Any, *, create_env_kwargs: dict[str, Any], **unused: Any) -> None:
        self._given, self._link = create_env_kwargs, create_env_kwargs["link"]
        self._link.attach()
        self._link.plays()
        self._use_buffers = self.closed = True

    def __iter__(self) -> Iterator[TensorDict]:
        # Set-up waits until here because upstream blocks, unwatched, on `__init__`.
        with self._link.reporting_errors():
            assignment, agent, self._is_synchronous = cloudpickle.loads(self._given["job"])
            self._open(assignment, agent)
            kept = None
            while True:
                version = self._link.receive_after_changes(self._change)
                self._given["weights"].read(agent, version)
                part, report = self._play(version)
                # Upstream moves the first part to shared memory, and expects it to be refilled in place.
                kept = part if kept is None else kept.update_(part)
                self._link.send(report)
                yield kept

    def _open(self, assignment: Assignment, agent: Agent) -> None:
        _close_at_exit((envs := assignment.make_envs()).close)
        self._rollout, self._change = Rollout(envs, assignment, agent), envs.set_attributes

    def _play(self, version: int) -> tuple[TensorDict, _Report]:
        rollout = self._rollout
        part = rollout.play(version, self._link.beat)
        # With lag, the next part needs older weights than a checkpoint holds, so a resume cannot be exact.
        positions = rollout.positions() if self._is_synchronous else None
        return part, _Report(rollout.envs.take_episodes(), positions, rollout.restored)


class _StockWorker(_Worker):
    """Plays with upstream's own loop."""

    def _open(self, assignment: Assignment, agent: Agent) -> None:
        shared, lock = self._given["transforms"]
        self._stock = stock = StockPlay(assignment, agent, shared, lock, self._link.beat)
        _close_at_exit(stock.close)
        self._change = stock.set_attributes
        frames = len(assignment.indices) * assignment.steps
        self._collector = Collector(
            stock.env, stock.policy, frames_per_batch=frames, use_buffers=False, trust_policy=True
        )

    def _play(self, version: int) -> tuple[TensorDict, _Report]:
        self._stock.begin()
        part = self._stock.part(self._collector.next(), version)
        return part, _Report(self._stock.take_episodes(), None, False)
