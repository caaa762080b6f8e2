"""Collection in the learner's own thread: the simplest to debug."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from toolkit.collect.assignment import Assignment
from toolkit.collect.positions import Positions
from toolkit.collect.protocol import Collected, frames_in
from toolkit.collect.worker import Job, Worker
from toolkit.models import Agent
from toolkit.parallel.isolation import env_code
from toolkit.parallel.watchdog import beat, watching


class InlineCollector:
    """One `Worker`, which acts with the learner's own model."""

    def __init__(
        self, assignment: Assignment, model: Agent, timeout: float, whole_episodes: bool = False
    ) -> None:
        self._job, self._timeout = Job(assignment, model, whole_episodes, reports_positions=True), timeout
        self._version, self._held = 0, ExitStack()

    def start(self, frames: int, positions: Positions | None = None) -> None:
        job = self._job._replace(assignment=self._job.assignment.after(frames, positions))
        self._held.enter_context(watching())
        with env_code("The env", self._timeout):
            self._worker = Worker(job)
            self._held.callback(self._worker.close)

    def collect(self) -> Collected:
        with env_code("The env", self._timeout):
            part = self._worker.play(self._version, beat)
        metrics = {"policy_lag": 0.0}
        return Collected(
            part.batch, frames_in(part.batch), part.episodes, metrics, 1, part.positions, part.restored
        )

    def update_weights(self) -> None:
        self._version += 1

    def set_env(self, values: Mapping[str, Any]) -> None:
        self._worker.set_env(values)

    def close(self) -> None:
        self._held.close()
