"""Collection by Ray actors, on TorchRL's `RayCollector`. All uses of its internals are here.

As with `async`, part `n` is played with weights version `n - 1`. The weights travel with each request,
because upstream's weight sync waits for ever on an actor that has died.
"""

import copy
import sys
import time
import traceback
from collections import deque
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch

from toolkit.collect.protocol import Collected, frames_in
from toolkit.collect.rollout import Assignment, Rollout
from toolkit.errors import WorkerFailed, notice
from toolkit.models import Agent
from toolkit.parallel.isolation import SECONDS_TO_CLOSE
from toolkit.parallel.processes import usable_cpus
from toolkit.parallel.ray_cluster import joining, ray

# isort: split
# Only now, because these import Ray, which must first be set up.
from torchrl.collectors import Collector
from torchrl.collectors.distributed import RayCollector

_LOSSES_IN_A_ROW = 3
_RESOURCES = {"num_cpus": 1}


class RayWorkers:
    def __init__(self, assignment: Assignment, model: Agent, workers: int | None, timeout: float) -> None:
        self._assignment, self._model, self._timeout = assignment, model, timeout
        self._count = workers or min(len(assignment.indices), usable_cpus())
        self._upstream: Any = None
        self._actors: list[Any] = []

    def start(self, frames: int, positions: object = None) -> None:
        self._frames, self._version, self._batches = frames, 0, 0
        with joining(self._count) as options:
            self._upstream = RayCollector(
                [dict] * self._count,  # `_Actor` makes the real envs
                torch.nn.Identity(),
                frames_per_batch=1,
                collector_class=_Actor,
                remote_configs=_RESOURCES,
                weight_sync_schemes={},
                ray_init_config=options,
            )
        self._actors = list(self._upstream.remote_collectors)
        self._asked: list[deque[Any]] = [deque() for _ in self._actors]
        self._publish()
        for index in range(self._count):
            self._begin(index, requests=2)

    def collect(self) -> Collected:
        self.update_weights()
        self._lost = 0
        parts, episodes = zip(*(self._next_part(index) for index in range(self._count)), strict=True)
        batch: Any = torch.cat(parts)
        self._batches += 1
        self._frames += frames_in(batch)
        metrics = {"policy_lag": self._version - float(batch["policy_version"].double().mean())}
        metrics |= {"worker_restarted": 1} if self._lost else {}
        return Collected(batch, frames_in(batch), [e for ended in episodes for e in ended], metrics)

    def update_weights(self) -> None:
        if self._version < self._batches:
            self._version += 1
            self._publish()
            for index in range(self._count):
                self._ask(index)

    def set_env(self, values: Mapping[str, Any]) -> None:
        for actor in self._actors:
            actor.set_env.remote(dict(values))

    def close(self) -> None:
        upstream, self._upstream = self._upstream, None
        if upstream is not None:
            # Upstream only kills its actors.
            closing = [actor.close_envs.remote() for actor in self._actors]
            ray.wait(closing, num_returns=len(closing), timeout=SECONDS_TO_CLOSE)
            upstream.shutdown()

    def _publish(self) -> None:
        self._weights = ray.put({name: t.numpy(force=True) for name, t in self._model.state_dict().items()})

    def _begin(self, index: int, requests: int) -> None:
        share = self._assignment.after(self._frames).split(self._count)[index]
        self._actors[index].take_job.remote(cloudpickle.dumps((share, copy.deepcopy(self._model).cpu())))
        self._asked[index].clear()
        for _ in range(requests):
            self._ask(index)

    def _ask(self, index: int) -> None:
        self._asked[index].append(self._actors[index].play.remote(self._weights, self._version))

    def _next_part(self, index: int) -> Any:
        for _ in range(_LOSSES_IN_A_ROW):
            try:
                part = self._wait_for(self._asked[index][0], index)
                if isinstance(part, str):
                    raise WorkerFailed(f"Ray worker {index} failed:\n{part}")
                self._asked[index].popleft()
                return part
            except ray.exceptions.RayError as error:
                cause = str(error).splitlines()[0]
                notice(f"warning: Ray worker {index} was lost. Another takes its envs, with new episodes.")
                ray.kill(self._actors[index])
                self._upstream.add_collectors([dict], 1, None, [{}], [_RESOURCES])
                self._actors[index], self._lost = self._upstream.remote_collectors[-1], self._lost + 1
                self._begin(index, len(self._asked[index]))
        raise WorkerFailed(f"Ray worker {index} was lost {_LOSSES_IN_A_ROW} times in a row: {cause}")

    def _wait_for(self, answer: Any, index: int) -> Any:
        deadline = time.monotonic() + self._timeout
        while not ray.wait([answer], timeout=0.2)[0]:  # short waits let signals through
            if time.monotonic() > deadline:
                raise WorkerFailed(
                    f"Ray worker {index} has sent no batch in {self._timeout:g} s. If it is only slow, raise "
                    "--env-timeout. If the cluster has no free core for it, lower --workers."
                )
        return ray.get(answer)


class _Actor(Collector):
    def __init__(self, *unused: Any, **also_unused: Any) -> None:
        self.closed, self._changes = True, dict[str, Any]()
        self._rollout: Rollout | None = None

    def print_remote_collector_info(self) -> None:
        """Upstream calls this to log each actor's address."""

    def close_envs(self) -> None:
        if self._rollout is not None:
            self._rollout.envs.close()

    def set_env(self, values: dict[str, Any]) -> None:
        self._changes |= values  # for `play` to make, because only its errors are read

    def take_job(self, job: bytes) -> None:
        self._job = job

    def play(self, weights: dict[str, Any], version: int) -> Any:
        """A part and its episodes, or a traceback as text. Some exceptions end the actor if Ray gets them."""
        try:
            return self._play(weights, version)
        except (Exception, SystemExit):
            return traceback.format_exc()

    def _play(self, weights: dict[str, Any], version: int) -> Any:
        if self._rollout is None:  # here, because only this call's errors are read
            torch.set_num_threads(1)
            sys.stdout = sys.stderr
            share, self._model = cloudpickle.loads(self._job)
            self._rollout = Rollout(share.make_envs(), share, self._model)
        changes, self._changes = self._changes, {}
        self._rollout.envs.set_attributes(changes)
        self._model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return self._rollout.play(version), self._rollout.envs.take_episodes()
