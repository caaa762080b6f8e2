"""Env workers that hold no network, and one process that answers them all in batches.

TorchRL's `InferenceServer` runs in a thread, and passes TensorDicts through queues. Here a request is one
group's observations in shared memory and a short message, and the learner's own thread answers.
"""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch

from toolkit.collect.assignment import Assignment, RandomStart
from toolkit.collect.protocol import Collected, frames_in, policy_lag
from toolkit.collect.rollout import Recorder, as_batch
from toolkit.envs.batch import Episode
from toolkit.models import Agent
from toolkit.parallel import forkserver
from toolkit.parallel.processes import Children, Link
from toolkit.parallel.seeds import Stream
from toolkit.spaces import MASK, Arrays

Shared = dict[str, torch.Tensor]


class ServerCollector:
    """A batch is the first `envs` whole rows to arrive, each `steps` consecutive steps of one env.

    So a fast worker gives more rows than a slow one, and never waits for it.
    """

    def __init__(self, assignment: Assignment, model: Agent, children: Children) -> None:
        forkserver.start()
        self._assignment, self._model, self._children = assignment, model, children
        self._size = len(assignment.indices)
        self._rows: deque[dict] = deque()
        self._version = 0

    def start(self, frames: int, positions: object = None) -> None:
        assignment, spaces = self._assignment.after(frames), self._model.spaces
        self._rows.clear()
        self._actor = self._model.acting(self._size, assignment.gpu)
        self._states = self._actor.state.copy()
        self._generator = np.random.default_rng(assignment.seeds(Stream.ACTIONS))
        self._random = RandomStart(assignment, spaces, [self._generator])
        trial = self._decide(spaces.empty_observations(self._size), np.ones(self._size, bool))
        answers = trial | {"policy_version": np.zeros(self._size, np.int64)}
        requests = spaces.empty_observations(self._size) | {"is_init": np.zeros(self._size, bool)}
        shared = _share(requests), _share(answers)
        self._requests, self._answers = ({k: v.numpy() for k, v in part.items()} for part in shared)
        shares = assignment.split(self._children.count)
        self._groups = [np.array(share.indices) - assignment.indices.start for share in shares]
        jobs = zip(shares, self._groups, strict=True)
        self._children.start(_play, [(cloudpickle.dumps(share), group, *shared) for share, group in jobs])

    def collect(self) -> Collected:
        episodes: list[Episode] = []
        sizes: list[int] = []
        waits: list[float] = []
        began = time.monotonic()
        while len(self._rows) < self._size:
            asking = []
            for worker, (asked_at, finished) in self._children.receive():
                asking.append((worker, asked_at))
                if finished:
                    columns, ended = finished
                    count = len(self._groups[worker])
                    self._rows.extend(
                        {key: array[row] for key, array in columns.items()} for row in range(count)
                    )
                    episodes += ended
            sizes.append(self._answer([worker for worker, _ in asking]))
            waits += [time.monotonic() - max(asked_at, began) for _, asked_at in asking]
        rows = [self._rows.popleft() for _ in range(self._size)]
        batch = as_batch({key: np.stack([row[key] for row in rows]) for key in rows[0]})
        metrics = {"policy_lag": policy_lag(batch, self._version)}
        if sizes:
            metrics |= {"server_batch": float(np.mean(sizes)), "server_wait_ms": 1000 * float(np.mean(waits))}
        self._random.end_batch()
        return Collected(self._model.arrange(batch), frames_in(batch), episodes, metrics)

    def update_weights(self) -> None:
        self._version += 1  # the server acts with the learner's own model

    def set_env(self, values: Mapping[str, Any]) -> None:
        self._children.broadcast(dict(values))

    def close(self) -> None:
        self._children.close()

    def _answer(self, workers: list[int]) -> int:
        rows = np.concatenate([self._groups[worker] for worker in workers])
        observations = {key: array[rows] for key, array in self._requests.items()}
        is_init, self._actor.state = observations.pop("is_init"), self._states[rows]
        decision = self._decide(observations, is_init)
        self._states[rows] = self._actor.state
        for key, array in decision.items():
            self._answers[key][rows] = array
        self._answers["policy_version"][rows] = self._version
        for worker in workers:
            self._children.send(worker, None)
        return len(rows)

    def _decide(self, observations: Arrays, is_init: np.ndarray) -> Arrays:
        count = len(is_init)
        decision = self._actor.act(observations, self._actor.draw([self._generator], count)[:, 0], is_init)
        if self._random.is_on:
            decision["action"] = self._random.actions(count, observations.get(MASK))
        return self._actor.finish(decision)


def _share(arrays: Arrays) -> Shared:
    return {key: torch.tensor(array).share_memory_() for key, array in arrays.items()}


def _play(link: Link, job: bytes, group: np.ndarray, shared_requests: Shared, shared_answers: Shared) -> None:
    link.plays()
    assignment = cloudpickle.loads(job)
    requests, answers = (
        {k: v.numpy() for k, v in part.items()} for part in (shared_requests, shared_answers)
    )
    envs = assignment.make_envs()
    recorder, finished = Recorder(assignment), None
    try:
        while True:
            for _ in range(assignment.steps):
                for key, array in (envs.observations | {"is_init": envs.is_init}).items():
                    requests[key][group] = array
                link.send((time.monotonic(), finished))
                finished = None
                link.receive_after_changes(envs.set_attributes)
                recorder.step(envs, {key: array[group] for key, array in answers.items()})
            finished = (recorder.take(), envs.take_episodes())
    finally:
        envs.close()
