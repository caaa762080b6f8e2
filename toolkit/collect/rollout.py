"""The acting loop that every collector runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from toolkit.collect.assignment import Assignment, RandomStart
from toolkit.collect.positions import ActionLog, Positions
from toolkit.envs.batch import EnvBatch, Step
from toolkit.models import Agent
from toolkit.models.on_host import OnHost
from toolkit.parallel.seeds import Stream
from toolkit.spaces import MASK, Arrays
from toolkit.spaces.joint import PRESENT, REWARDS, TeamSpaces

_LONGEST_EPISODE = 100_000
_NOISE_STEPS = 100


class Recorder:
    """Turns what happened in some envs into a batch's columns."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self.generators = [np.random.default_rng(seed) for seed in assignment.seeds(Stream.ACTIONS)]
        spaces = assignment.source.spaces
        self._agents = [len(spaces.agents)] if isinstance(spaces, TeamSpaces) else []
        self._discounted = np.zeros((len(assignment.indices), *self._agents), np.float32)
        self._before: list[Arrays] = []
        self._after: list[Step] = []

    def step(self, envs: EnvBatch, decision: Arrays, rows: list[int] | None = None) -> Step:
        """Take `decision["action"]`, and keep all of `decision`. If `rows` are named, no env is reset."""
        self.add(envs.observations, envs.is_init, decision, envs.step(decision["action"], rows, rows is None))
        return self._after[-1]

    def add(self, observations: Arrays, is_init: np.ndarray, decision: Arrays, step: Step) -> None:
        self._before.append({**observations, "is_init": is_init[:, None], **decision})
        self._after.append(step)

    def take(self) -> dict[Any, np.ndarray]:
        """The steps since the last call, as arrays of shape (envs, steps, ...) under TorchRL's keys."""
        before, after = self._before, self._after
        self._before, self._after = [], []
        observations, *signals, played, infos = zip(*after, strict=True)
        rewards, terminated, truncated = (_by_env(column)[..., None] for column in signals)
        columns: dict = {key: _by_env([step[key] for step in before]) for key in before[0]}
        columns |= {("next", key): _by_env([step[key] for step in observations]) for key in observations[0]}
        for key in infos[0]:
            columns["next", "info", key] = _by_env([info[key] for info in infos])[..., None]
        if "next_core_state" in columns:
            columns["next", "core_state"] = columns.pop("next_core_state")
        if played[0] is not None:
            columns["collector", "mask"] = _by_env(played)
        ends = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        columns |= {("next", key): value for key, value in {"reward": rewards, **ends}.items()}
        paid, starts = rewards[..., 0], columns["is_init"][..., 0]
        if self._agents:
            paid, starts = columns["next", REWARDS] * columns[PRESENT], columns["is_init"]
        columns["discounted_return"] = self._discounted_returns(paid, starts)
        columns["env"] = np.repeat(np.array(self._assignment.indices)[:, None], len(after), 1)
        return columns

    def state(self, row: int) -> dict[str, Any]:
        return {
            "noise": self.generators[row].bit_generator.state,
            "discounted": self._discounted[row].tolist(),
        }

    def load_state(self, row: int, state: dict[str, Any]) -> None:
        self.generators[row].bit_generator.state, self._discounted[row] = state["noise"], state["discounted"]

    def _discounted_returns(self, rewards: np.ndarray, is_init: np.ndarray) -> np.ndarray:
        """The discounted sum of each episode's rewards so far. Its spread scales the rewards."""
        if (limit := self._assignment.reward_clip) is not None:
            rewards = rewards.clip(-limit, limit)
        carried = np.where(is_init, 0, np.float32(self._assignment.gamma))
        returns = np.empty_like(rewards)
        for step in range(rewards.shape[1]):
            self._discounted = returns[:, step] = self._discounted * carried[:, step] + rewards[:, step]
        return returns


class Player:
    """Decides for some envs, each with a random stream of its own, and finishes their batches."""

    def __init__(self, assignment: Assignment, agent: Agent, recorder: Recorder) -> None:
        self.actor, self.steps = agent.acting(len(assignment.indices), assignment.gpu), assignment.steps
        self._agent, self._generators = agent, recorder.generators
        self._random = RandomStart(assignment, agent.spaces, recorder.generators)

    def noise(self, steps: int) -> np.ndarray:
        return self.actor.draw(self._generators, steps)

    def decide(self, observations: Arrays, noise: np.ndarray, is_init: np.ndarray) -> Arrays:
        decision = self.actor.act(observations, noise, is_init)
        if self._random.is_on:
            decision["action"] = self._random.actions(len(is_init), observations.get(MASK))
        return decision

    def batch(self, columns: dict, version: int) -> TensorDict:
        self._random.end_batch()
        columns = self.actor.finish(columns) | {"policy_version": np.full_like(columns["env"], version)}
        return self._agent.arrange(as_batch(columns))


class Rollout:
    """Plays an agent in some envs.

    It stands in for the loop in TorchRL's `Collector`, whose TensorDicts cost more at each step than a small
    env and its network together. `--collector torchrl` runs that loop, and gives the same batches.
    """

    def __init__(self, envs: EnvBatch, assignment: Assignment, agent: Agent) -> None:
        self.envs = envs
        self._recorder = Recorder(assignment)
        self._on_host = OnHost(agent, envs.size, assignment.gpu.may_leave_card)
        with self._on_host.lent():
            self._player = Player(assignment, agent, self._recorder)
        self._indices, self._log = assignment.indices, ActionLog(envs)
        self.restored = self._restore(assignment)

    def positions(self) -> Positions | None:
        """All that a later run needs to play the batches that this one would play next."""
        if (positions := self._log.positions()) is None:
            return None
        return {
            index: position | self._recorder.state(row) | {"core_state": self._player.actor.state[row]}
            for row, (index, position) in enumerate(zip(self._indices, positions, strict=True))
        }

    def _restore(self, assignment: Assignment) -> bool:
        known = assignment.positions or {}
        if assignment.source.steps_as_one or not known.keys() >= set(self._indices):
            return False
        if not self._log.restore([known[index] for index in self._indices]):
            self.envs.reset(dict(enumerate(assignment.seeds(Stream.ENV))))
            return False
        for row, index in enumerate(self._indices):
            self._recorder.load_state(row, known[index])
            self._player.actor.state[row] = known[index]["core_state"]
        return True

    def play(self, version: int, beat: Callable[[], object] = lambda: None) -> TensorDict:
        """One batch from the model's present weights. `beat` is called at every step."""
        envs, player = self.envs, self._player
        with self._on_host.lent():
            for noise in player.noise(player.steps):
                self._recorder.step(envs, player.decide(envs.observations, noise, envs.is_init))
                beat()
            return self._batch(version)

    def play_episodes(self, version: int, beat: Callable[[], object] = lambda: None) -> TensorDict:
        """One whole episode in each env, padded with zero rewards to the length of the longest."""
        with self._on_host.lent():
            self._play_to_the_end(beat)
            return self._batch(version)

    def _play_to_the_end(self, beat: Callable[[], object]) -> None:
        envs, playing = self.envs, np.ones(self.envs.size, bool)
        for _ in range(_LONGEST_EPISODE // _NOISE_STEPS):
            for noise in self._player.noise(_NOISE_STEPS):
                decision = self._player.decide(envs.observations, noise, envs.is_init) | {"playing": playing}
                step = self._recorder.step(envs, decision, np.flatnonzero(playing).tolist())
                playing = playing & ~(step.terminated | step.truncated)
                beat()
                if not playing.any():
                    envs.reset(dict.fromkeys(range(envs.size)))
                    return
        raise RuntimeError(
            f"An episode has not ended in {_LONGEST_EPISODE:,} steps. Set --max-episode-steps."
        )

    def _batch(self, version: int) -> TensorDict:
        columns = self._recorder.take()
        if "playing" in columns:
            columns["collector", "mask"] = columns.pop("playing")
        self._log.extend(columns["action"])
        return self._player.batch(columns, version)


def as_batch(columns: dict) -> TensorDict:
    tensors = {key: torch.from_numpy(array) for key, array in columns.items()}
    return TensorDict(tensors, columns["env"].shape, torch.device("cpu"))


def _by_env(steps: list[np.ndarray] | tuple[np.ndarray, ...]) -> np.ndarray:
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))
