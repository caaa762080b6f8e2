"""Collection in the learner's own thread: the simplest to debug."""

from collections.abc import Callable

from tensordict import TensorDict

from toolkit.collect.protocol import Collected
from toolkit.collect.rollout import Assignment, Rollout
from toolkit.models import ActorCritic


class InlineCollector:
    def __init__(
        self,
        assignment: Assignment,
        model: ActorCritic,
        store: Callable[[TensorDict], object] = lambda batch: None,
        whole_episodes: bool = False,
    ) -> None:
        self._assignment, self._model, self._store = assignment, model, store
        self._whole_episodes = whole_episodes
        self._rollout: Rollout | None = None
        self._version = 0

    def start(self, frames: int) -> None:
        assignment = self._assignment.after(frames)
        self._rollout = Rollout(assignment.make_envs(), assignment, self._model)

    def collect(self) -> Collected:
        assert self._rollout is not None, "start() comes first"
        if self._whole_episodes:
            batch = self._rollout.play_episodes(self._version)
            frames = int(batch["collector", "mask"].sum())
        else:
            batch = self._rollout.play(self._version)
            frames = batch.numel()
        self._store(batch)
        return Collected(batch, frames, self._rollout.envs.take_episodes(), {"policy_lag": 0.0})

    def update_weights(self) -> None:
        self._version += 1

    def close(self) -> None:
        if self._rollout is not None:
            self._rollout.envs.close()
