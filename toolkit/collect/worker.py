"""What plays a share of a run's envs, wherever it runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensordict import TensorDict

from toolkit.collect.assignment import Assignment
from toolkit.collect.positions import Positions
from toolkit.collect.rollout import Rollout
from toolkit.envs.batch import EnvBatch, Episode
from toolkit.envs.vector import make_batch
from toolkit.models import Agent


class Job(NamedTuple):
    assignment: Assignment
    agent: Agent
    whole_episodes: bool
    # With lag, the next part needs older weights than a checkpoint holds, so a resume cannot be exact.
    reports_positions: bool


class Part(NamedTuple):
    """One worker's share of a batch."""

    batch: TensorDict
    episodes: list[Episode]
    positions: Positions | None = None
    restored: bool = False
    is_from_new_worker: bool = False  # that took the place of a lost one


class Worker:
    def __init__(self, job: Job) -> None:
        self._job = job
        # Whole episodes need each env alone, so that it can wait for the others.
        self._envs = job.assignment.make_envs(EnvBatch if job.whole_episodes else make_batch)
        try:
            self._rollout = Rollout(self._envs, job.assignment, job.agent)
        except BaseException:
            self.close()
            raise

    def play(self, version: int, beat: Callable[[], object]) -> Part:
        """With the agent's present weights, whose number is `version`. `beat` is called at every step."""
        rollout = self._rollout
        batch = (
            rollout.play_episodes(version, beat) if self._job.whole_episodes else rollout.play(version, beat)
        )
        positions = rollout.positions() if self._job.reports_positions else None
        return Part(batch, self._envs.take_episodes(), positions, rollout.restored)

    def set_env(self, values: Mapping[str, Any]) -> None:
        self._envs.set_attributes(values)

    def close(self) -> None:
        self._envs.close()
