"""Collection by worker processes, on TorchRL's `MultiAsyncCollector`. All uses of its internals are here.

A batch is one part from each worker. A worker plays its part `n` with weights version `n - lag`, and waits
until that version exists. So `lag=1` overlaps acting with learning, `lag=0` is synchronous, and both repeat.
"""

import copy
from collections import deque
from collections.abc import Iterator
from queue import Empty
from typing import Any, NamedTuple

import cloudpickle
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiAsyncCollector

from toolkit.collect.positions import Positions
from toolkit.collect.protocol import Collected, frames_in
from toolkit.collect.rollout import Assignment, Rollout
from toolkit.envs import BatchedEnv
from toolkit.envs.batch import Episode
from toolkit.models import ActorCritic
from toolkit.parallel import forkserver
from toolkit.parallel.processes import Children, Link
from toolkit.parallel.weights import WeightVersions


class _Report(NamedTuple):
    episodes: list[Episode]
    positions: Positions | None
    restored: bool


class WorkerCollector:
    def __init__(self, assignment: Assignment, model: ActorCritic, children: Children, lag: int) -> None:
        forkserver.start()
        self._assignment, self._model, self._lag = assignment, model, lag
        self._children = children
        self._weights = WeightVersions(model, slots=lag + 1)
        self._upstream: _Supervised | None = None

    def start(self, frames: int, positions: Positions | None = None) -> None:
        self._version = self._batches = 0
        self._children.open()
        shares = self._assignment.after(frames, positions).split(self._children.count)
        model = copy.deepcopy(self._model).cpu()
        self._weights.write(self._model, 0)
        jobs = [
            {"job": cloudpickle.dumps((share, model, self._lag == 0)), "link": link, "weights": self._weights}
            for share, link in zip(shares, self._children.links, strict=True)
        ]
        with forkserver.launching():
            self._upstream = _Supervised(self._children, jobs)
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

    def close(self) -> None:
        if self._upstream is not None:
            self._upstream.ask_to_close()
        self._children.close()
        if self._upstream is not None:
            threads = torch.get_num_threads()
            self._upstream.shutdown(raise_on_error=False)
            torch.set_num_threads(threads)  # shutdown raises the count


class _Supervised(MultiAsyncCollector):
    """A `MultiAsyncCollector` that drops no part, and raises when a worker fails or hangs."""

    def __init__(self, children: Children, jobs: list[dict[str, Any]]) -> None:
        super().__init__(
            [dict] * len(jobs),  # `_Worker` makes the real env, where its errors can be reported
            create_env_kwargs=jobs,
            collector_class=_Worker,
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

    def ask_to_close(self) -> None:
        for pipe in self.pipes:
            pipe.close()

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


class _Worker(Collector):
    """Runs in each worker process."""

    def __init__(self, _: Any, *, create_env_kwargs: dict[str, Any], **unused: Any) -> None:
        self._job, self._weights = create_env_kwargs["job"], create_env_kwargs["weights"]
        self._link: Link = create_env_kwargs["link"]
        self._link.attach()
        self._use_buffers = self.closed = True

    def __iter__(self) -> Iterator[TensorDict]:
        # Set-up waits until here because upstream blocks, unwatched, on `__init__`.
        with self._link.reporting_errors():
            assignment, self._model, self._is_synchronous = cloudpickle.loads(self._job)
            env = BatchedEnv._around(assignment.make_envs())
            self._part: TensorDict | None = None
            frames = len(assignment.indices) * assignment.steps
            options = {"trust_policy": True, "track_traj_ids": False, "return_same_td": True}
            super().__init__(env, self._model.actor, frames_per_batch=frames, use_buffers=False, **options)
            # Only now: upstream has just reset the envs, which would undo a resume.
            self._rollout = Rollout(env._batch, assignment, self._model)
            yield from self.iterator()

    def rollout(self) -> TensorDict:
        version = self._link.receive()
        self._weights.read(self._model, version)
        part = self._rollout.play(version, self._link.beat)
        # Upstream moves the first part to shared memory, and expects it to be refilled in place.
        self._part = part if self._part is None else self._part.update_(part)
        # With lag, the next part needs older weights than a checkpoint holds, so a resume cannot be exact.
        positions = self._rollout.positions() if self._is_synchronous else None
        self._link.send(_Report(self._rollout.envs.take_episodes(), positions, self._rollout.restored))
        return self._part
