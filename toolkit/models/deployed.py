"""A policy as one function of tensors, from raw observations to legal actions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from toolkit.errors import InputError
from toolkit.models.decider import Decider
from toolkit.spaces import MASK, Leaf, Path, Spaces

# What a TorchRL env's transforms did to each observation key in training, as (shift, scale).
Normalizers = Mapping[str, tuple[Tensor, Tensor]]


def action_name(path: Path) -> str:
    return "/".join(map(str, ("action", *path)))


class Deployed(nn.Module):
    """The greedy policy, unless it `samples` one choice. Every input and output has a batch axis first."""

    def __init__(self, agent: Decider) -> None:
        super().__init__()
        self.agent, self.legal = agent, LegalActions(agent.spaces)
        self.normalizers: Normalizers = {}
        self.also: tuple[str, ...] = ()
        self.samples = False

    @property
    def leaves(self) -> list[Leaf]:
        return self.agent.spaces.leaves if "value" in self.also else self.agent.actor_leaves

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        agent = self.agent
        typed = {leaf.key: inputs[leaf.key].to(_torch_type(leaf.dtype)) for leaf in self.leaves}
        typed |= {MASK: inputs[MASK]} if agent.spaces.masked else {}
        typed |= {"core_state": inputs["state"]} if agent.state_size else {}
        rows, state = agent.greedy(typed := normalized(typed, self.normalizers))
        if self.samples:  # the first of some exponential clocks to ring is a sample
            chances = extra_output(agent, "probabilities", typed)
            waits = -torch.rand_like(chances).clamp(1e-20, 1 - 1e-7).log()
            rows = (chances / waits).argmax(-1, keepdim=True)
        results = self.legal(rows) | ({} if state is None else {"next_state": state})
        return results | {name: extra_output(agent, name, typed) for name in self.also}


def extra_output(agent: Decider, name: str, inputs: Mapping[str, Tensor]) -> Tensor:
    """The `value` of each row, or its `probabilities`."""
    if name == "value":
        if (value := agent.value(inputs)) is None:
            raise InputError(
                "This policy holds no critic, so it has no value. Off-policy critics only train it."
            )
        return value.squeeze(-1) if value.ndim == 3 else value.flatten()  # a team has one for each agent
    if not agent.spaces.choices:
        raise InputError("This policy's actions are continuous, so they have no probabilities.")
    if (found := agent.probabilities(inputs)) is None:
        raise InputError("This policy writes neither logits nor probs, so it has no probabilities.")
    return found


def normalized(observations: Mapping[str, Tensor], normalizers: Normalizers) -> dict[str, Tensor]:
    return {
        key: ((value - normalizers[key][0]) / normalizers[key][1]).float() if key in normalizers else value
        for key, value in observations.items()
    }


class LegalActions(nn.Module):
    """From a batch of action rows to a legal value of each leaf of the action."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._spaces = spaces
        self.parts = nn.ModuleList(
            (_Clipped if isinstance(space, Box) else _Chosen)(space) for _, space in spaces.action_parts
        )

    def forward(self, rows: Tensor) -> dict[str, Tensor]:
        results = {}
        next_choice, next_value = 0, len(self._spaces.choices)
        for (path, space), part in zip(self._spaces.action_parts, self.parts, strict=True):
            width = math.prod(space.shape)
            if isinstance(space, Box):
                start, next_value = next_value, next_value + width
            else:
                start, next_choice = next_choice, next_choice + width
            values = rows[:, start : start + width].reshape(-1, *space.shape)
            results[action_name(path)] = part(values).to(_torch_type(space.dtype))
        return results


class _Clipped(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, space: Box) -> None:
        super().__init__()
        self._rounds = np.dtype(space.dtype).kind != "f"
        precision = np.float32 if space.dtype == np.float32 else np.float64
        self.register_buffer("low", torch.tensor(space.low.astype(precision)))
        self.register_buffer("high", torch.tensor(space.high.astype(precision)))

    def forward(self, values: Tensor) -> Tensor:
        values = values.round() if self._rounds else values
        return values.to(self.low.dtype).maximum(self.low).minimum(self.high)


class _Chosen(nn.Module):
    start: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.register_buffer("start", torch.tensor(np.asarray(getattr(space, "start", 0), np.int64)))

    def forward(self, indices: Tensor) -> Tensor:
        return indices.long() + self.start


def _torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
