"""The acting loop that every collector runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from toolkit.collect.positions import ActionLog, Positions
from toolkit.config.base import BaseConfig
from toolkit.envs import EnvSource
from toolkit.envs.batch import EnvBatch, Step
from toolkit.envs.vector import make_batch
from toolkit.graphs.gpu import GpuOptions
from toolkit.models import ActorCritic
from toolkit.models.acting import Acting
from toolkit.models.distribution import draw_noise
from toolkit.parallel import Ranks
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces import Arrays

_LONGEST_EPISODE = 100_000
_NOISE_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Which of a run's envs to step. Seeds follow an env's index, not the process that holds it."""

    source: EnvSource
    indices: range
    steps: int
    gamma: float
    seed: int
    reward_clip: float | None = None
    gpu: GpuOptions = GpuOptions()
    frames_done: int = 0
    positions: Positions | None = None

    @classmethod
    def for_learner(cls, source: EnvSource, config: BaseConfig, ranks: Ranks) -> "Assignment":
        indices = range(ranks.rank * config.envs, (ranks.rank + 1) * config.envs)
        gpu = GpuOptions(config.pin_memory, config.cuda_graphs)
        return cls(source, indices, config.steps, config.gamma, config.seed, config.reward_clip, gpu)

    def after(self, frames: int, positions: Positions | None = None) -> "Assignment":
        return dataclasses.replace(self, frames_done=frames, positions=positions)

    def split(self, parts: int) -> list["Assignment"]:
        edges = [len(self.indices) * part // parts for part in range(parts + 1)]
        shares = (self.indices[edges[part] : edges[part + 1]] for part in range(parts))
        return [dataclasses.replace(self, indices=share) for share in shares]

    def seeds(self, stream: Stream) -> list[int]:
        # With the frame count in them, a resumed run does not play its first episodes again.
        return [derive_seed(self.seed, stream, index, self.frames_done) for index in self.indices]

    def make_envs(self, make: Callable[..., EnvBatch] = make_batch) -> EnvBatch:
        return make(self.source, self.seeds(Stream.ENV), self.indices.start)


class Recorder:
    """Steps envs with the actions that it is given, and turns what happened into a batch."""

    def __init__(self, envs: EnvBatch, assignment: Assignment) -> None:
        self.envs = envs
        self._assignment = assignment
        self._generators = [np.random.default_rng(seed) for seed in assignment.seeds(Stream.ACTIONS)]
        self._discounted = np.zeros(envs.size, np.float32)
        self._before: list[Arrays] = []
        self._after: list[Step] = []

    def noise(self, steps: int) -> np.ndarray:
        """Unit sampling noise of shape (steps, envs, outputs), from each env's own stream."""
        return np.stack([draw_noise(self.envs.spaces, generator, steps) for generator in self._generators], 1)

    def step(self, decision: Arrays, rows: list[int] | None = None) -> Step:
        """Take `decision["action"]`, and keep all of `decision`. If `rows` are named, no env is reset."""
        envs = self.envs
        self._before.append({**envs.observations, "is_init": envs.is_init[:, None], **decision})
        self._after.append(envs.step(decision["action"], rows, reset=rows is None))
        return self._after[-1]

    def take(self) -> dict[str | tuple[str, str], np.ndarray]:
        """The steps since the last call, as arrays of shape (envs, steps, ...) under TorchRL's keys."""
        before, after = self._before, self._after
        self._before, self._after = [], []
        observations, *signals, played = zip(*after, strict=True)
        rewards, terminated, truncated = (_by_env(column)[..., None] for column in signals)
        columns: dict = {key: _by_env([step[key] for step in before]) for key in before[0]}
        columns |= {("next", key): _by_env([step[key] for step in observations]) for key in observations[0]}
        if "next_core_state" in columns:
            columns["next", "core_state"] = columns.pop("next_core_state")
        if played[0] is not None:
            columns["collector", "mask"] = _by_env(played)
        ends = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        columns |= {("next", key): value for key, value in {"reward": rewards, **ends}.items()}
        columns["discounted_return"] = self._discounted_returns(rewards[..., 0], columns["is_init"][..., 0])
        columns["env"] = np.repeat(np.array(self._assignment.indices)[:, None], len(after), 1)
        return columns

    def state(self, row: int) -> dict[str, Any]:
        return {
            "noise": self._generators[row].bit_generator.state,
            "discounted": float(self._discounted[row]),
        }

    def load_state(self, row: int, state: dict[str, Any]) -> None:
        self._generators[row].bit_generator.state, self._discounted[row] = state["noise"], state["discounted"]

    def _discounted_returns(self, rewards: np.ndarray, is_init: np.ndarray) -> np.ndarray:
        """The discounted sum of each episode's rewards so far. Its spread scales the rewards."""
        if (limit := self._assignment.reward_clip) is not None:
            rewards = rewards.clip(-limit, limit)
        carried = np.where(is_init, 0, np.float32(self._assignment.gamma))
        returns = np.empty_like(rewards)
        for step in range(rewards.shape[1]):
            self._discounted = returns[:, step] = self._discounted * carried[:, step] + rewards[:, step]
        return returns


class Rollout:
    """Plays a model in some envs.

    It stands in for the loop in TorchRL's `Collector`, whose TensorDicts cost more at each step than a small
    env and its network together. The batches are the same.
    """

    def __init__(self, envs: EnvBatch, assignment: Assignment, model: ActorCritic) -> None:
        self.envs = envs
        self._steps = assignment.steps
        self._recorder = Recorder(envs, assignment)
        self._acting = Acting(model, envs.size, assignment.gpu)
        self._indices, self._log = assignment.indices, ActionLog(envs)
        self.restored = self._restore(assignment)

    def positions(self) -> Positions | None:
        """All that a later run needs to play the batches that this one would play next."""
        if (positions := self._log.positions()) is None:
            return None
        return {
            index: position | self._recorder.state(row) | {"core_state": self._acting.state[row]}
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
            self._acting.state[row] = known[index]["core_state"]
        return True

    def play(self, version: int, beat: Callable[[], object] = lambda: None) -> TensorDict:
        """One batch from the model's present weights. `beat` is called at every step."""
        for noise in self._acting.scale_noise(self._recorder.noise(self._steps)):
            self._recorder.step(self._acting.act(self.envs.observations, noise, self.envs.is_init))
            beat()
        return self._batch(version)

    def play_episodes(self, version: int, beat: Callable[[], object] = lambda: None) -> TensorDict:
        """One whole episode in each env, padded with zero rewards to the length of the longest."""
        envs, playing = self.envs, np.ones(self.envs.size, bool)
        for _ in range(_LONGEST_EPISODE // _NOISE_STEPS):
            for noise in self._acting.scale_noise(self._recorder.noise(_NOISE_STEPS)):
                decision = self._acting.act(envs.observations, noise, envs.is_init) | {"mask": playing}
                step = self._recorder.step(decision, np.flatnonzero(playing).tolist())
                playing = playing & ~(step.terminated | step.truncated)
                beat()
                if not playing.any():
                    envs.reset(dict.fromkeys(range(envs.size)))
                    return self._batch(version).rename_key_("mask", ("collector", "mask"))
        raise RuntimeError(
            f"An episode has not ended in {_LONGEST_EPISODE:,} steps. Set --max-episode-steps."
        )

    def _batch(self, version: int) -> TensorDict:
        columns = self._recorder.take()
        columns["action_log_prob"] = self._acting.log_prob(columns.pop("outputs"), columns["action"])
        self._log.extend(columns["action"])
        columns["policy_version"] = np.full_like(columns["env"], version)
        return as_batch(columns)


def as_batch(columns: dict) -> TensorDict:
    tensors = {key: torch.from_numpy(array) for key, array in columns.items()}
    return TensorDict(tensors, columns["env"].shape, torch.device("cpu"))


def _by_env(steps: list[np.ndarray] | tuple[np.ndarray, ...]) -> np.ndarray:
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))
