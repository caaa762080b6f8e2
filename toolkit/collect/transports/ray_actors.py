"""Workers as Ray actors. The weights travel with each request, so a lost actor holds nothing up."""

import sys
import time
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import torch

from toolkit.collect.protocol import frames_in
from toolkit.collect.worker import Job, Part, Worker
from toolkit.errors import WorkerFailed, notice
from toolkit.models import Agent
from toolkit.parallel.isolation import SECONDS_TO_CLOSE
from toolkit.parallel.ray_cluster import joining, ray

_LOSSES_IN_A_ROW = 3


class RayActors:
    """A lost actor is replaced, and its envs go on with new episodes."""

    device = torch.device("cpu")

    def __init__(self, count: int, timeout: float) -> None:
        self.count, self._timeout = count, timeout
        self._actors: list[Any] = []
        self._has_started_ray = False

    def start(self, jobs: Sequence[Job]) -> None:
        if not ray.is_initialized():
            with joining(self.count) as options:
                ray.init(**options)
            self._has_started_ray = True
        self._jobs, self._frames = jobs, jobs[0].assignment.frames_done
        self._actors = [_new_actor(job) for job in jobs]
        self._asked: list[deque[Any]] = [deque() for _ in jobs]

    def send_weights(self, model: Agent, version: int) -> None:
        weights = {name: tensor.numpy(force=True) for name, tensor in model.state_dict().items()}
        self._request = (ray.put(weights), version)

    def ask(self, version: int) -> None:
        for actor, asked in zip(self._actors, self._asked, strict=True):
            asked.append(actor.play.remote(*self._request))

    def receive(self) -> list[Part]:
        parts = [self._next_part(index) for index in range(self.count)]
        self._frames += sum(frames_in(part.batch) for part in parts)
        return parts

    def set_env(self, values: Mapping[str, Any]) -> None:
        for actor in self._actors:
            actor.set_env.remote(dict(values))

    def close(self) -> None:
        actors, self._actors = self._actors, []
        if actors:
            ray.wait(
                [actor.close.remote() for actor in actors], num_returns=len(actors), timeout=SECONDS_TO_CLOSE
            )
        for actor in actors:
            ray.kill(actor)
        if self._has_started_ray:
            self._has_started_ray = False
            ray.shutdown()

    def _next_part(self, index: int) -> Part:
        for losses in range(_LOSSES_IN_A_ROW):
            try:
                part = self._wait_for(self._asked[index][0], index)
            except ray.exceptions.RayError as error:
                cause = str(error).splitlines()[0]
                notice(f"warning: Ray worker {index} was lost. Another takes its envs, with new episodes.")
                self._replace(index)
                continue
            if isinstance(part, str):
                raise WorkerFailed(f"Ray worker {index} failed:\n{part}")
            self._asked[index].popleft()
            return part._replace(is_from_new_worker=losses > 0)
        raise WorkerFailed(f"Ray worker {index} was lost {_LOSSES_IN_A_ROW} times in a row: {cause}")

    def _replace(self, index: int) -> None:
        ray.kill(self._actors[index])
        job = self._jobs[index]
        actor = self._actors[index] = _new_actor(job._replace(assignment=job.assignment.after(self._frames)))
        self._asked[index] = deque(actor.play.remote(*self._request) for _ in self._asked[index])

    def _wait_for(self, answer: Any, index: int) -> Any:
        deadline = time.monotonic() + self._timeout
        while not ray.wait([answer], timeout=0.2)[0]:  # short waits let signals through
            if time.monotonic() > deadline:
                raise WorkerFailed(
                    f"Ray worker {index} has sent no batch in {self._timeout:g} s. If it is only slow, raise "
                    "--env-timeout. If the cluster has no free core for it, lower --workers."
                )
        return ray.get(answer)


def _new_actor(job: Job) -> Any:
    return ray.remote(num_cpus=1)(_Actor).remote(cloudpickle.dumps(job))


class _Actor:
    """All its work waits for `play`, because only that call's errors are read."""

    def __init__(self, job: bytes) -> None:
        self._pickled_job, self._changes = job, dict[str, Any]()
        self._worker: Worker | None = None

    def set_env(self, values: dict[str, Any]) -> None:
        self._changes |= values

    def play(self, weights: dict[str, Any], version: int) -> Part | str:
        """A traceback comes as text, because some exceptions end the actor if Ray gets them."""
        try:
            if self._worker is None:
                torch.set_num_threads(1)
                sys.stdout = sys.stderr
                self._job = cloudpickle.loads(self._pickled_job)
                self._worker = Worker(self._job)
            changes, self._changes = self._changes, {}
            self._worker.set_env(changes)
            self._job.agent.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
            return self._worker.play(version, lambda: None)
        except (Exception, SystemExit):
            return traceback.format_exc()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
