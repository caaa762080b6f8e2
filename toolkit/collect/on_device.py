"""Collection from a batched TorchRL env, with env, policy and batch all on the learner's device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from toolkit.collect.protocol import Collected
from toolkit.collect.rollout import Assignment
from toolkit.envs.batch import Episode
from toolkit.envs.from_torchrl import set_action
from toolkit.graphs.gpu import CudaGraph, TensorFunction
from toolkit.models import ActorCritic
from toolkit.models.deployed import LegalActions
from toolkit.parallel.seeds import Stream
from toolkit.parallel.watchdog import watchdog
from toolkit.spaces import MASK


class DeviceCollector:
    """No value is read back within a batch, unless the env itself reads one."""

    def __init__(self, assignment: Assignment, model: ActorCritic, timeout: float) -> None:
        self._assignment, self._model, self._timeout = assignment, model, timeout
        self._size, self._device = len(assignment.indices), model.device
        self._env = assignment.source.make_on_device(self._size, self._device)
        self._legal = LegalActions(model.spaces).to(self._device)
        self._graph: TensorFunction | None = None
        self._version = 0

    def start(self, frames: int, positions: object = None) -> None:
        assignment, size, device = self._assignment.after(frames), self._size, self._device
        self._generator = torch.Generator(device).manual_seed(assignment.seeds(Stream.ACTIONS)[0])
        self._env.set_seed(assignment.seeds(Stream.ENV)[0])
        self._now = self._env.reset()
        self._is_init = torch.ones(size, 1, dtype=torch.bool, device=device)
        self._state = torch.zeros(size, self._model.network.state_size, device=device)
        self._sums = torch.zeros(
            size, 3, device=device
        )  # each episode's return, length and discounted return

    @torch.no_grad()
    def collect(self) -> Collected:
        steps = []
        with watchdog("The env", self._timeout) as beat:
            for noise in self._noise():
                steps.append(self._step(noise))
                beat()
        columns = {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}
        for key, column in columns.items():
            if column.is_floating_point() and "next" in key and not column.isfinite().all():
                row, step = (~column.isfinite()).nonzero()[0, :2].tolist()
                raise FloatingPointError(
                    f"Env {row} gave a NaN or infinite {key[-1]} at step {step} of a batch."
                )
        batch = TensorDict(columns, [self._size, len(steps)], self._device)
        batch["action_log_prob"] = self._model.distribution(batch.pop("outputs")).log_prob(batch["action"])
        indices = torch.tensor(self._assignment.indices, device=self._device)
        batch["env"] = indices[:, None].repeat(1, len(steps))
        batch["policy_version"] = torch.full_like(batch["env"], self._version)
        episodes = _episodes(batch.pop("episode"), batch["next", "done"].squeeze(-1))
        return Collected(batch, batch.numel(), episodes, {"policy_lag": 0.0})

    def update_weights(self) -> None:
        self._version += 1

    def close(self) -> None:
        self._env.close(raise_if_closed=False)

    def _noise(self) -> Tensor:
        spaces, shape = self._model.spaces, (self._assignment.steps, self._size)
        options: dict[str, Any] = {"device": self._device, "generator": self._generator}
        gumbel = -(-torch.rand(*shape, sum(spaces.choices), **options).clamp_min(1e-20).log()).log()
        normal, std = torch.randn(*shape, spaces.continuous, **options), self._model.action_std()
        return torch.cat([gumbel, normal if std is None else normal * std], -1)

    def _step(self, noise: Tensor) -> dict[Any, Tensor]:
        spaces, is_init = self._model.spaces, self._is_init
        inputs = self._observations(self._now)
        if self._model.is_recurrent:
            inputs["core_state"] = self._state * ~is_init
        outputs, *state = self._infer(inputs)
        *logits, means = (outputs + noise).split([*spaces.choices, spaces.continuous], 1)
        choices = [part.argmax(1, keepdim=True) for part in logits]
        row = torch.cat([*choices, means] if spaces.continuous else choices, 1)
        [action] = self._legal(outputs + noise).values()
        stepped, self._now = self._env.step_and_maybe_reset(set_action(self._env, self._now, action))
        after = stepped["next"]
        reward = after[self._env.reward_key].float().reshape(-1, 1)
        done, terminated = (after[name].reshape(-1, 1).clone() for name in ("done", "terminated"))
        limit = self._assignment.reward_clip or torch.inf
        self._sums = self._sums * ~is_init
        self._sums[:, 2] *= self._assignment.gamma
        self._sums += torch.cat([reward, torch.ones_like(reward), reward.clamp(-limit, limit)], 1)
        self._is_init, following = done, self._observations(after)
        if state:
            self._state = following["core_state"] = state[0]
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
            "outputs": outputs,
            "action": row,
            "discounted_return": self._sums[:, 2],
            **{("next", key): value for key, value in following.items()},
            **{("episode", name): value.clone() for name, value in numbers.items() if value.ndim == 1},
        }

    def _infer(self, inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        forward = functools.partial(self._model._flat_outputs, list(inputs))
        if self._graph is None and self._assignment.gpu.cuda_graphs and self._device.type == "cuda":
            self._graph = CudaGraph(forward, list(inputs.values()))
        return (self._graph or forward)(*inputs.values())

    def _observations(self, data: TensorDict) -> dict[str, Tensor]:
        """Copies, because an env may reuse its tensors."""
        spaces = self._model.spaces
        types = {leaf.key: getattr(torch, leaf.dtype.name) for leaf in spaces.leaves}
        found = {leaf.key: leaf.pick(data).to(types[leaf.key], copy=True) for leaf in spaces.leaves}
        return found | {MASK: data[MASK].to(torch.bool, copy=True).flatten(1)} if spaces.masked else found


def _episodes(numbers: TensorDict, done: Tensor) -> list[Episode]:
    columns = {name: values.T[done.T].double().tolist() for name, values in numbers.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
