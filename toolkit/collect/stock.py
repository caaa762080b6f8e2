"""The worker of `--collector torchrl`, which plays with TorchRL's own loop."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, InitTracker, SerialEnv, StepCounter, TransformedEnv

from toolkit.collect.assignment import Assignment
from toolkit.collect.rollout import Player, Recorder
from toolkit.collect.worker import Job, Part
from toolkit.envs import BatchedEnv
from toolkit.envs.adapters.from_torchrl import set_action
from toolkit.envs.attributes import set_attributes
from toolkit.envs.batch import Episode, Step
from toolkit.envs.transforms import TaskRewards
from toolkit.parallel.isolation import close_all, seed_globals
from toolkit.parallel.seeds import Stream
from toolkit.spaces import MASK, Arrays


class StockWorker:
    """`shared` is the state of the env's transforms, which all workers change under `lock`."""

    def __init__(self, job: Job, shared: Mapping[str, Tensor], lock: Any) -> None:
        assignment, agent = job.assignment, job.agent
        source, seeds = assignment.source, assignment.seeds(Stream.ENV)
        self._spaces, self._indices = source.spaces, assignment.indices
        self._batched = (
            None if source.facts.is_torchrl else BatchedEnv(source, seeds, assignment.indices.start)
        )
        self._envs: list[EnvBase] = []
        self._taps: list[TaskRewards | None] = []
        if self._batched is None:
            self.env = TransformedEnv(
                self._users_env(assignment, shared, lock), InitTracker(), auto_unwrap=False
            )
        else:
            self.env = TransformedEnv(self._batched)
        if source.facts.is_torchrl and source.own_step_limit:
            self.env.append_transform(StepCounter(source.own_step_limit, step_count_key="steps_taken"))
        self._recorder = Recorder(assignment)
        self._player = Player(assignment, agent, self._recorder)
        self._sums = np.zeros((len(seeds), 2))  # each episode's return and length
        self._episodes: list[Episode] = []
        frames, policy = len(assignment.indices) * assignment.steps, _Policy(self._act, self.env)
        self._collector = Collector(
            self.env, policy, frames_per_batch=frames, use_buffers=False, trust_policy=True
        )

    def play(self, version: int, beat: Callable[[], object]) -> Part:
        self._beat = beat
        self._noise = iter(self._player.noise(self._player.steps))
        self._before: list[tuple[Arrays, np.ndarray, Arrays]] = []
        self._task_rewards: list[list[Any]] = []
        self._numbers: list[Arrays] = []
        batch = self._as_batch(self._collector.next(), version)
        return Part(batch, self._take_episodes())

    def _as_batch(self, data: TensorDict, version: int) -> TensorDict:
        self._note_step()
        for step, after in enumerate(data["next"].unbind(1)):
            reward = after[self.env.reward_key].float().numpy(force=True).flatten()
            done, terminated = (after[key].numpy(force=True).flatten() for key in ("done", "terminated"))
            truncated = (
                after["truncated"].numpy(force=True).flatten() if self._batched else done & ~terminated
            )
            following = self._observations(after, {"reward": reward})
            if MASK in following:
                following[MASK][terminated | ~self._spaces.allows_an_action(following[MASK])] = True
            outcome = Step(following, reward, terminated, truncated, info=self._numbers[step])
            self._recorder.add(*self._before[step], outcome)
            tapped = self._task_rewards[step]
            self._sums += np.stack([np.hstack(tapped) if tapped else reward, np.ones_like(reward)], 1)
            self._episodes += [{"return": float(total), "length": int(n)} for total, n in self._sums[done]]
            self._sums[done] = 0
        return self._player.batch(self._recorder.take(), version)

    def set_env(self, values: Mapping[str, Any]) -> None:
        for env in self._envs if self._batched is None else self._batched._batch._envs:
            set_attributes(env, values)

    def close(self) -> None:
        own = [functools.partial(env.close, raise_if_closed=False) for env in self._envs]
        close_all(own if self._batched is None else [self._batched.close])

    def _take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return self._batched._batch.take_episodes() if self._batched else episodes

    def _users_env(self, assignment: Assignment, shared: Mapping[str, Tensor], lock: Any) -> EnvBase:
        source, seeds = assignment.source, assignment.seeds(Stream.ENV)
        seed_globals(seeds[0])
        envs = self._envs = source.make_torchrl(len(seeds))
        for env, seed in zip(envs, seeds, strict=False):
            self._taps.append(TaskRewards.within(env))
            if shared and source.transforms:
                source.transforms.attach(env, shared, lock)
            env.set_seed(seed)
        return envs[0] if source.vectorized else SerialEnv(len(envs), [lambda env=env: env for env in envs])

    def _note_step(self) -> None:
        """Keep what the last step gave that TorchRL's loop does not carry."""
        rewards = [tap.take() for tap in self._taps if tap]
        if self._before:
            self._task_rewards.append(rewards)
            self._numbers.append(self._batched._batch.last_numbers if self._batched else {})

    def _act(self, data: TensorDict) -> TensorDict:
        self._beat()
        self._note_step()
        observations, is_init = self._observations(data), data["is_init"].numpy(force=True).flatten()
        decision = self._player.decide(observations, next(self._noise), is_init)
        self._before.append((observations, is_init, decision))
        if self._batched:
            return data.set("action", torch.from_numpy(decision["action"]))
        return set_action(
            self.env, data, torch.as_tensor(np.array(self._spaces.env_actions(decision["action"])))
        )

    def _observations(self, data: TensorDict, more: Arrays | None = None) -> Arrays:
        found = {
            x.key: (data[x.key] if self._batched else x.pick(data), x.dtype) for x in self._spaces.leaves
        }
        arrays = {key: tensor.numpy(force=True).astype(dtype) for key, (tensor, dtype) in found.items()}
        if self._spaces.masked:
            arrays[MASK] = data[MASK].flatten(1).numpy(force=True).astype(bool)
        for key, array in (arrays | (more or {})).items():
            if not np.isfinite(array).all():
                row = self._indices[np.argwhere(~np.isfinite(array))[0, 0]]
                raise FloatingPointError(f"Env {row} gave a NaN or infinite {key}.")
        return arrays


class _Policy(TensorDictModuleBase):
    def __init__(self, act: Callable[[TensorDict], TensorDict], env: EnvBase) -> None:
        super().__init__()
        self.in_keys, self.out_keys, self._act = list(env.observation_keys), [env.action_key], act

    def forward(self, data: TensorDict) -> TensorDict:
        return self._act(data)
