"""Collection by workers, over any transport.

A batch is one part from each worker. A worker plays its part `n` with weights version `n - lag`, and waits
until that version exists. So `lag=1` overlaps acting with learning, `lag=0` is synchronous, and both repeat.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import tensordict
import torch
from tensordict import TensorDict

from toolkit.collect.assignment import Assignment
from toolkit.collect.positions import Positions
from toolkit.collect.protocol import Collected, frames_in, policy_lag
from toolkit.collect.worker import Job, Part
from toolkit.models import Agent


class Transport(Protocol):
    """Runs a `Worker` for each job, and carries weights to it and parts back."""

    count: int
    device: torch.device  # that its workers act on

    def start(self, jobs: Sequence[Job]) -> None: ...

    def send_weights(self, model: Agent, version: int) -> None: ...

    def ask(self, version: int) -> None:
        """Have each worker play one more part, with the weights that were last sent."""

    def receive(self) -> list[Part]:
        """Wait for each worker's next part. Raise if one has failed or hung."""

    def set_env(self, values: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


class Workers:
    def __init__(
        self,
        assignment: Assignment,
        model: Agent,
        transport: Transport,
        lag: int,
        whole_episodes: bool = False,
    ) -> None:
        self._assignment, self._model, self._transport = assignment, model, transport
        self._lag, self._whole_episodes = lag, whole_episodes

    def start(self, frames: int, positions: Positions | None = None) -> None:
        self._version = self._batches = 0
        shares = self._assignment.after(frames, positions).split(self._transport.count)
        agent = copy.deepcopy(self._model).to(self._transport.device)
        self._transport.start([Job(share, agent, self._whole_episodes, self._lag == 0) for share in shares])
        self._transport.send_weights(self._model, 0)
        for _ in range(self._lag + 1):
            self._transport.ask(0)

    def collect(self) -> Collected:
        self.update_weights()  # if the recipe has not, the workers would wait for ever
        parts = self._transport.receive()
        self._batches += 1
        batch = _joined([part.batch for part in parts])
        metrics = {"policy_lag": policy_lag(batch, self._version)}
        if any(part.is_from_new_worker for part in parts):
            metrics["worker_restarted"] = 1
        return Collected(
            batch,
            frames_in(batch),
            [episode for part in parts for episode in part.episodes],
            metrics,
            positions={index: place for part in parts for index, place in (part.positions or {}).items()},
            restored=all(part.restored for part in parts),
        )

    def update_weights(self) -> None:
        if self._version < self._batches:  # a second call would overwrite a version that is in use
            self._version += 1
            self._transport.send_weights(self._model, self._version)
            self._transport.ask(self._version)

    def set_env(self, values: Mapping[str, Any]) -> None:
        self._transport.set_env(values)

    def close(self) -> None:
        self._transport.close()


def _joined(batches: list[TensorDict]) -> TensorDict:
    """Whole episodes differ in length. Zeros pad them, and so count as not played."""
    if len(batches) == 1:
        return batches[0]
    longest = max(batch.shape[1] for batch in batches)
    padded = [
        tensordict.pad(x, [0, 0, 0, longest - x.shape[1]]) if x.shape[1] < longest else x for x in batches
    ]
    return torch.cat(padded)
