"""Collection in the learner's own thread: the simplest to debug."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from tensordict import TensorDict

from toolkit.collect.positions import Positions
from toolkit.collect.protocol import Collected, frames_in
from toolkit.collect.rollout import Assignment, Rollout
from toolkit.envs.batch import EnvBatch
from toolkit.models import Agent
from toolkit.parallel.isolation import env_code
from toolkit.parallel.watchdog import beat, watching


class InlineCollector:
    def __init__(
        self,
        assignment: Assignment,
        model: Agent,
        timeout: float,
        store: Callable[[TensorDict], object] = lambda batch: None,
        whole_episodes: bool = False,
    ) -> None:
        self._assignment, self._model, self._timeout, self._store = assignment, model, timeout, store
        self._whole_episodes = whole_episodes
        self._rollout: Rollout | None = None
        self._version, self._held = 0, ExitStack()

    def start(self, frames: int, positions: Positions | None = None) -> None:
        assignment = self._assignment.after(frames, positions)
        self._held.enter_context(watching())
        with env_code("The env", self._timeout):
            # Whole episodes need each env alone, so that it can wait for the others.
            envs = assignment.make_envs(EnvBatch) if self._whole_episodes else assignment.make_envs()
            self._held.callback(envs.close)
            self._rollout = Rollout(envs, assignment, self._model)

    def collect(self) -> Collected:
        rollout = self._rollout
        assert rollout is not None, "start() comes first"
        with env_code("The env", self._timeout):
            batch = (rollout.play_episodes if self._whole_episodes else rollout.play)(self._version, beat)
        self._store(batch)
        episodes, metrics = rollout.envs.take_episodes(), {"policy_lag": 0.0}
        return Collected(batch, frames_in(batch), episodes, metrics, 1, rollout.positions(), rollout.restored)

    def update_weights(self) -> None:
        self._version += 1

    def set_env(self, values: Mapping[str, Any]) -> None:
        assert self._rollout is not None, "start() comes first"
        self._rollout.envs.set_attributes(values)

    def close(self) -> None:
        self._held.close()
