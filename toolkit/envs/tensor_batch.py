"""Batched envs stepped with tensors alone, on whatever device they use."""

from typing import Any, NamedTuple

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torchrl.envs import EnvBase

from toolkit.envs.adapters.conforming import ConformingVector
from toolkit.envs.adapters.from_torchrl import set_action
from toolkit.envs.info_numbers import entries
from toolkit.envs.source import EnvSource
from toolkit.errors import InputError
from toolkit.spaces import MASK, Spaces

Tensors = dict[str, Tensor]


class DeviceStep(NamedTuple):
    """Signals have the shape (envs, 1). `after` has an ended episode's final observation."""

    after: Tensors
    reward: Tensor
    terminated: Tensor
    done: Tensor
    figures: Tensors
    played: Tensor | None = None  # false where a step was spent on resetting


class OnDevice:
    """`now` is what the next actions answer. Its tensors are copies, because an env may reuse its own."""

    now: Tensors

    def __init__(self, env: Any, spaces: Spaces, size: int, device: torch.device) -> None:
        self.env, self._spaces, self._size, self._device = env, spaces, size, device

    def _observations(self, data: Any, masks: Any) -> Tensors:
        found = {}
        for leaf in self._spaces.leaves:
            value = found[leaf.key] = self._own(leaf.pick(data), getattr(torch, leaf.dtype.name))
            if value.shape != (shape := (self._size, *leaf.shape)):
                raise InputError(f"{leaf.key} has shape {tuple(value.shape)}, but its space has {shape}.")
        return found | {MASK: self._own(masks[MASK], torch.bool).flatten(1)} if self._spaces.masked else found

    def _own(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(values).detach().to(self._device, dtype, copy=True)

    def _signals(self, reward: Any, terminated: Any, done: Any) -> list[Tensor]:
        pairs = ((reward, torch.float32), (terminated, torch.bool), (done, torch.bool))
        return [self._own(values, dtype).reshape(self._size, 1) for values, dtype in pairs]

    def _figures(self, info: Any) -> Tensors:
        return {
            name: self._own(value, torch.float32).flatten()
            for name, value in entries(info)
            if isinstance(value, Tensor) and value.ndim and value.numel() == self._size
            if not name.rpartition(".")[2].startswith("_") and not name.startswith(("final_", MASK))
        }


class TorchRLOnDevice(OnDevice):
    env: EnvBase

    def reset(self, seed: int) -> None:
        self.env.set_seed(seed)
        self._data = self.env.reset()
        self.now = self._observations(self._data, self._data)

    def step(self, action: Tensor) -> DeviceStep:
        stepped, self._data = self.env.step_and_maybe_reset(set_action(self.env, self._data, action))
        after, self.now = stepped["next"], self._observations(self._data, self._data)
        reward, terminated, done = self._signals(
            after[self.env.reward_key], after["terminated"], after["done"]
        )
        figures = self._figures(after.get("info", {}))
        return DeviceStep(self._observations(after, after), reward, terminated, done, figures)

    def close(self) -> None:
        self.env.close(raise_if_closed=False)


class VectorOnDevice(OnDevice):
    """For a Gymnasium vector env that takes and gives tensors."""

    env: ConformingVector

    def reset(self, seed: int) -> None:
        shown, info = self.env.call(self.env.env.reset, seed=seed)
        self.now, self._its_device = self._shown(shown, info), self._spaces.leaves[0].pick(shown).device
        self._resetting = torch.zeros(self._size, 1, dtype=torch.bool, device=self._device)

    def step(self, action: Tensor) -> DeviceStep:
        env = self.env
        shown, rewards, ends, cuts, info = env.call(env.env.step, action.to(self._its_device))
        reward, terminated, truncated = self._signals(rewards, ends, cuts)
        done, figures = terminated | truncated, self._figures(info)
        before, after = self.now, self._shown(shown, info)
        self.now = after
        final = info.get("final_obs", info.get("final_observation"))
        if env.mode is AutoresetMode.NEXT_STEP and final is None:
            played = ~self._resetting
            self._resetting = done & played
            return DeviceStep(after, reward * played, terminated | ~played, done | ~played, figures, played)
        if env.mode is AutoresetMode.DISABLED:
            if done.any():
                fresh = env.call(env.env.reset, options={"reset_mask": done.flatten().to(self._its_device)})
                self.now = _where(done, self._shown(*fresh), after)
        elif env.mode is AutoresetMode.SAME_STEP and isinstance(final, Tensor | dict):
            after = _where(done, self._shown(final, info if MASK in info else final), after)
            figures |= _where(done, last := self._figures(info.get("final_info", {})), last | figures)
        elif env.mode is AutoresetMode.SAME_STEP and final is None:
            after = _where(done, before, after)  # as in `ConformingVector`
        else:
            raise InputError(
                "With --collector device, a vector env that resets in the step that ends an episode must set "
                "metadata['autoreset_mode'] to SAME_STEP. Any info['final_obs'] needs a row for each env."
            )
        return DeviceStep(after, reward, terminated, done, figures)

    def close(self) -> None:
        self.env.close()

    def _shown(self, observations: Any, info: Any) -> Tensors:
        return self._observations(observations, observations if self._spaces.mask_in_observation else info)


def make_on_device(
    source: EnvSource, size: int, device: Any, seed: int = 0
) -> TorchRLOnDevice | VectorOnDevice:
    """One batched env that is stepped with tensors, and lives on `device` if it can be told to."""
    if source.takes_tensors and len(source.spaces.action_parts) == 1:
        vector = ConformingVector(lambda: source.maker.on_device(size, device), seed, False, True)
        return VectorOnDevice(source.with_changes(vector), source.spaces, size, device)
    made = source.maker.on_device(size, device) if source.vectorized and source.facts.is_torchrl else None
    if made is None and not source.wrappers:
        with source.make() as env:
            if make := getattr(env.unwrapped, "on_device", None):
                made = make(size, device, source.step_limit)
    if not isinstance(made, EnvBase):
        raise InputError(
            "--collector device needs the navigation task, or a callable that takes num_envs and returns "
            "a batched TorchRL env or a vector env of tensors, with one array as its action and no "
            f"wrappers. Choose another collector for {source.name}."
        )
    return TorchRLOnDevice(source.with_changes(made), source.spaces, size, device)


def _where(rows: Tensor, there: Tensors, elsewhere: Tensors) -> Tensors:
    return {k: torch.where(rows.view(-1, *[1] * (v.ndim - 1)), v, elsewhere[k]) for k, v in there.items()}
