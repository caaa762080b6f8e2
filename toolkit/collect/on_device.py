"""Collection from a batched env of tensors, with env, policy and batch all on the learner's device."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from toolkit.collect.assignment import Assignment, RandomStart
from toolkit.collect.protocol import Collected, frames_in
from toolkit.envs.attributes import set_attributes
from toolkit.envs.info_numbers import Episode, is_summed, logged_as, warn_of_missing
from toolkit.envs.tensor_batch import make_on_device
from toolkit.models import Agent
from toolkit.models.deployed import LegalActions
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
        self._actor = model.acting(self._size, assignment.gpu)
        self._version = 0
        self._unseen_keys = set(assignment.source.info_keys)

    def start(self, frames: int, positions: object = None) -> None:
        assignment, size, device = self._assignment.after(frames), self._size, self._device
        self._generator = torch.Generator(device).manual_seed(assignment.seeds(Stream.ACTIONS)[0])
        generator = np.random.default_rng(assignment.seeds(Stream.ACTIONS))
        self._random = RandomStart(assignment, self._model.spaces, [generator])
        self._held.enter_context(watching())
        self._env = self._make_env() if self._env is None else self._env
        with env_code("The env", self._timeout):
            self.set_env(assignment.source.changes)
            self._env.reset(assignment.seeds(Stream.ENV)[0])
        self._summed: dict[str, Tensor] = {}
        self._is_init = torch.ones(size, 1, dtype=torch.bool, device=device)
        self._state = torch.zeros(size, self._model.state_size, device=device)
        # Each episode's return, length and discounted return.
        self._sums = torch.zeros(size, 3, device=device)

    @torch.no_grad()
    def collect(self) -> Collected:
        steps = []
        with env_code("The env", self._timeout):
            for noise in self._actor.draw_tensors(self._generator, self._assignment.steps):
                steps.append(self._step(noise))
                beat()
        episodes = _episodes([step.pop("episode") for step in steps], [step.pop("ended") for step in steps])
        columns = {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}
        for key, column in columns.items():
            if column.is_floating_point() and key[0] == "next" and not column.isfinite().all():
                row, step = (~column.isfinite()).nonzero()[0, :2].tolist()
                raise FloatingPointError(
                    f"Env {row} gave a NaN or infinite {key[-1]} at step {step} of a batch."
                )
        batch = TensorDict(self._actor.finish_tensors(columns), [self._size, len(steps)], self._device)
        self._random.end_batch()
        for key in sorted(self._unseen_keys) if episodes else ():
            warn_of_missing("--info-keys", key, episodes[0])
            self._unseen_keys.discard(key)
        indices = torch.tensor(self._assignment.indices, device=self._device)
        batch["env"] = indices[:, None].repeat(1, len(steps))
        batch["policy_version"] = torch.full_like(batch["env"], self._version)
        return Collected(self._model.arrange(batch), frames_in(batch), episodes, {"policy_lag": 0.0})

    def update_weights(self) -> None:
        self._version += 1

    def set_env(self, values: Mapping[str, Any]) -> None:
        set_attributes(self._env.env, values)

    def close(self) -> None:
        env, self._env = self._env, None
        with self._held:
            close_all([] if env is None else [env.close])

    def _make_env(self) -> Any:
        with env_code("The env", self._timeout):
            return make_on_device(
                self._assignment.source, self._size, self._device, self._assignment.seeds(Stream.GLOBAL)[0]
            )

    def _step(self, noise: Tensor) -> dict[Any, Any]:
        is_init, inputs = self._is_init, dict(self._env.now)
        if self._model.state_size:
            inputs["core_state"] = self._state * ~is_init
        decision = self._actor.act_on_tensors(inputs | {"is_init": is_init}, noise)
        if self._random.is_on:
            masks = inputs[MASK].numpy(force=True) if MASK in inputs else None
            rows = self._random.actions(self._size, masks)
            decision["action"] = torch.tensor(rows, device=self._device)
        [action] = self._legal(decision["action"]).values()
        step = self._env.step(action)
        reward, done, following = step.reward, step.done, dict(step.after)
        limit = self._assignment.reward_clip or torch.inf
        self._sums = self._sums * ~is_init
        self._sums[:, 2] *= self._assignment.gamma
        self._sums += torch.cat([reward, torch.ones_like(reward), reward.clamp(-limit, limit)], 1)
        self._is_init = done
        if self._model.state_size:
            self._state = following["core_state"] = decision.pop("next_core_state")
        following |= {"reward": reward, "done": done, "terminated": step.terminated}
        following["truncated"] = done & ~step.terminated
        self._summed = {name: total * ~is_init[:, 0] for name, total in self._summed.items()}
        for name, values in step.figures.items():
            if is_summed(name, self._assignment.source.info_sum):
                self._summed[name] = self._summed.get(name, 0) + values
        figures = {logged_as(name): values for name, values in (step.figures | self._summed).items()}
        self._unseen_keys -= step.figures.keys()
        numbers = {}
        for key in self._assignment.source.info_keys:
            numbers["next", "info", key] = step.figures.get(key, torch.zeros_like(reward)).view_as(reward)
        return {
            **numbers,
            **inputs,
            "is_init": is_init,
            **decision,
            "discounted_return": self._sums[:, 2],
            **{("next", key): value for key, value in following.items()},
            **({} if step.played is None else {("collector", "mask"): step.played[:, 0]}),
            "episode": figures | {"return": self._sums[:, 0], "length": self._sums[:, 1]},
            "ended": (done if step.played is None else done & step.played)[:, 0],
        }


def _episodes(figures: list[dict[str, Tensor]], ended: list[Tensor]) -> list[Episode]:
    """From each step's figures, which need not have the same names."""
    done, absent = torch.stack(ended), torch.full_like(figures[0]["return"], torch.nan)
    names = dict.fromkeys(name for step in figures for name in step)
    columns = [torch.stack([step.get(name, absent) for step in figures])[done].tolist() for name in names]
    rows = (zip(names, row, strict=True) for row in zip(*columns, strict=True))
    return [{name: value for name, value in row if not math.isnan(value)} for row in rows]
