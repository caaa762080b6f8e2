"""Collection from a batched TorchRL env, with env, policy and batch all on the learner's device."""

import functools
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from toolkit.collect.protocol import Collected
from toolkit.collect.rollout import Assignment
from toolkit.envs.batch import Episode
from toolkit.envs.from_torchrl import set_action
from toolkit.models import Agent
from toolkit.models.deployed import LegalActions
from toolkit.models.distribution import uniform_actions
from toolkit.parallel.isolation import close_all, env_code
from toolkit.parallel.seeds import Stream
from toolkit.parallel.watchdog import beat, watching
from toolkit.spaces import MASK


class DeviceCollector:
    """No value is read back within a batch, unless the env itself reads one."""

    def __init__(self, assignment: Assignment, model: Agent, timeout: float) -> None:
        self._assignment, self._model, self._timeout = assignment, model, timeout
        self._size, self._device = len(assignment.indices), model.device
        self._held, self._env = ExitStack(), self._make_env()
        self._legal = LegalActions(model.spaces).to(self._device)
        self._actor = model.acting_on_device(self._size, assignment.gpu)
        self._version = 0

    def start(self, frames: int, positions: object = None) -> None:
        assignment, size, device = self._assignment.after(frames), self._size, self._device
        self._generator = torch.Generator(device).manual_seed(assignment.seeds(Stream.ACTIONS)[0])
        self._playing, self._batches = assignment, 0
        self._uniform = np.random.default_rng(assignment.seeds(Stream.ACTIONS))
        self._held.enter_context(watching())
        self._env = self._make_env() if self._env is None else self._env
        with env_code("The env", self._timeout):
            self._env.set_seed(assignment.seeds(Stream.ENV)[0])
            self._now = self._env.reset()
        self._is_init = torch.ones(size, 1, dtype=torch.bool, device=device)
        self._state = torch.zeros(size, self._model.state_size, device=device)
        self._sums = torch.zeros(
            size, 3, device=device
        )  # each episode's return, length and discounted return

    @torch.no_grad()
    def collect(self) -> Collected:
        steps = []
        with env_code("The env", self._timeout):
            for noise in self._actor.draw(self._generator, self._assignment.steps):
                steps.append(self._step(noise))
                beat()
        columns = {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}
        for key, column in columns.items():
            if column.is_floating_point() and key[0] == "next" and not column.isfinite().all():
                row, step = (~column.isfinite()).nonzero()[0, :2].tolist()
                raise FloatingPointError(
                    f"Env {row} gave a NaN or infinite {key[-1]} at step {step} of a batch."
                )
        batch = TensorDict(self._actor.finish(columns), [self._size, len(steps)], self._device)
        self._batches += 1
        indices = torch.tensor(self._assignment.indices, device=self._device)
        batch["env"] = indices[:, None].repeat(1, len(steps))
        batch["policy_version"] = torch.full_like(batch["env"], self._version)
        episodes = _episodes(batch.pop("episode"), batch["next", "done"].squeeze(-1))
        return Collected(self._model.arrange(batch), batch.numel(), episodes, {"policy_lag": 0.0})

    def update_weights(self) -> None:
        self._version += 1

    def close(self) -> None:
        env, self._env = self._env, None
        with self._held:
            close_all([] if env is None else [functools.partial(env.close, raise_if_closed=False)])

    def _make_env(self) -> Any:
        with env_code("The env", self._timeout):
            return self._assignment.source.make_on_device(self._size, self._device)

    def _step(self, noise: Tensor) -> dict[Any, Tensor]:
        is_init, inputs = self._is_init, self._observations(self._now)
        if self._model.state_size:
            inputs["core_state"] = self._state * ~is_init
        decision = self._actor.act(inputs | {"is_init": is_init}, noise)
        if self._playing.is_random(self._batches):
            masks = inputs[MASK].numpy(force=True) if MASK in inputs else None
            rows = uniform_actions(self._model.spaces, self._uniform, self._size, masks)
            decision["action"] = torch.tensor(rows, device=self._device)
        [action] = self._legal(decision["action"]).values()
        stepped, self._now = self._env.step_and_maybe_reset(set_action(self._env, self._now, action))
        after = stepped["next"]
        reward = after[self._env.reward_key].float().reshape(-1, 1)
        done, terminated = (after[name].reshape(-1, 1).clone() for name in ("done", "terminated"))
        limit = self._assignment.reward_clip or torch.inf
        self._sums = self._sums * ~is_init
        self._sums[:, 2] *= self._assignment.gamma
        self._sums += torch.cat([reward, torch.ones_like(reward), reward.clamp(-limit, limit)], 1)
        self._is_init, following = done, self._observations(after)
        if self._model.state_size:
            self._state = following["core_state"] = decision.pop("next_core_state")
        following |= {
            "reward": reward.clone(),
            "done": done,
            "terminated": terminated,
            "truncated": done & ~terminated,
        }
        numbers = {**after.get("info", {}), "return": self._sums[:, 0], "length": self._sums[:, 1]}
        return {
            **inputs,
            "is_init": is_init,
            **decision,
            "discounted_return": self._sums[:, 2],
            **{("next", key): value for key, value in following.items()},
            **{("episode", name): value.clone() for name, value in numbers.items() if value.ndim == 1},
        }

    def _observations(self, data: TensorDict) -> dict[str, Tensor]:
        """Copies, because an env may reuse its tensors."""
        spaces = self._model.spaces
        types = {leaf.key: getattr(torch, leaf.dtype.name) for leaf in spaces.leaves}
        found = {leaf.key: leaf.pick(data).to(types[leaf.key], copy=True) for leaf in spaces.leaves}
        return found | {MASK: data[MASK].to(torch.bool, copy=True).flatten(1)} if spaces.masked else found


def _episodes(numbers: TensorDict, done: Tensor) -> list[Episode]:
    columns = {name: values.T[done.T].double().tolist() for name, values in numbers.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
