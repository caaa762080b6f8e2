"""What a worker of `--collector torchrl` gives TorchRL's own loop, and what it makes of the result."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase, InitTracker, SerialEnv, StepCounter, TransformedEnv

from toolkit.collect.rollout import Assignment, Player, Recorder
from toolkit.envs import BatchedEnv
from toolkit.envs.attributes import set_attributes
from toolkit.envs.batch import Episode, Step
from toolkit.envs.from_torchrl import set_action
from toolkit.envs.transforms import TaskRewards
from toolkit.models import Agent
from toolkit.parallel.isolation import close_all, seed_globals
from toolkit.parallel.seeds import Stream
from toolkit.spaces import MASK, Arrays


class StockPlay:
    """`env` and `policy` are for a `Collector`. Call `begin` before each rollout, and `part` after."""

    def __init__(
        self,
        assignment: Assignment,
        agent: Agent,
        shared: Mapping[str, Tensor],
        lock: Any,
        beat: Callable[[], object],
    ) -> None:
        source, seeds = assignment.source, assignment.seeds(Stream.ENV)
        self._spaces, self._indices, self._beat = source.spaces, assignment.indices, beat
        self._batched = None if source.is_torchrl else BatchedEnv(source, seeds, assignment.indices.start)
        self._envs: list[EnvBase] = []
        self._taps: list[TaskRewards | None] = []
        if self._batched is None:
            self.env = TransformedEnv(
                self._users_env(assignment, shared, lock), InitTracker(), auto_unwrap=False
            )
        else:
            self.env = TransformedEnv(self._batched)
        if source.is_torchrl and source.own_step_limit:
            self.env.append_transform(StepCounter(source.own_step_limit, step_count_key="steps_taken"))
        self.policy = _Policy(self._act, self.env)
        self._recorder = Recorder(assignment)
        self._player = Player(assignment, agent, self._recorder)
        self._sums = np.zeros((len(seeds), 2))  # each episode's return and length
        self._episodes: list[Episode] = []

    def begin(self) -> None:
        self._noise = iter(self._player.noise(self._player.steps))
        self._before: list[tuple[Arrays, np.ndarray, Arrays]] = []
        self._task_rewards: list[list[Any]] = []

    def part(self, data: TensorDict, version: int) -> TensorDict:
        self._note_rewards()
        for step, after in enumerate(data["next"].unbind(1)):
            reward = after[self.env.reward_key].float().numpy(force=True).flatten()
            done, terminated = (after[key].numpy(force=True).flatten() for key in ("done", "terminated"))
            truncated = (
                after["truncated"].numpy(force=True).flatten() if self._batched else done & ~terminated
            )
            following = self._observations(after, {"reward": reward})
            if MASK in following:
                following[MASK][terminated | ~self._spaces.allows_an_action(following[MASK])] = True
            self._recorder.add(*self._before[step], Step(following, reward, terminated, truncated))
            tapped = self._task_rewards[step]
            self._sums += np.stack([np.hstack(tapped) if tapped else reward, np.ones_like(reward)], 1)
            self._episodes += [{"return": float(total), "length": int(n)} for total, n in self._sums[done]]
            self._sums[done] = 0
        return self._player.batch(self._recorder.take(), version)

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        for env in self._envs if self._batched is None else self._batched._batch._envs:
            set_attributes(env, values)

    def close(self) -> None:
        own = [functools.partial(env.close, raise_if_closed=False) for env in self._envs]
        close_all(own if self._batched is None else [self._batched.close])

    def take_episodes(self) -> list[Episode]:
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

    def _note_rewards(self) -> None:
        rewards = [tap.take() for tap in self._taps if tap]
        if self._before:
            self._task_rewards.append(rewards)

    def _act(self, data: TensorDict) -> TensorDict:
        self._beat()
        self._note_rewards()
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
