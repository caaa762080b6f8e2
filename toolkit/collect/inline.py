"""Collection in the learner's own process: the simplest to debug."""

from toolkit.collect.protocol import Collected
from toolkit.collect.rollout import Assignment, Rollout
from toolkit.models import ActorCritic


class InlineCollector:
    def __init__(self, assignment: Assignment, model: ActorCritic) -> None:
        self._assignment, self._model = assignment, model
        self._rollout: Rollout | None = None
        self._version = 0

    def start(self, frames: int) -> None:
        assignment = self._assignment.after(frames)
        self._rollout = Rollout(assignment.make_envs(), assignment, self._model)

    def collect(self) -> Collected:
        assert self._rollout is not None, "start() comes first"
        batch = self._rollout.play(self._version)
        return Collected(batch, batch.numel(), self._rollout.envs.take_episodes(), {"policy_lag": 0.0})

    def update_weights(self) -> None:
        self._version += 1

    def close(self) -> None:
        if self._rollout is not None:
            self._rollout.envs.close()
