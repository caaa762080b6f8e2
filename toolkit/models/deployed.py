"""A policy as one function of tensors, from raw observations to legal actions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from toolkit.models.actor_critic import ActorCritic
from toolkit.spaces import MASK, Path, Spaces


def action_name(path: Path) -> str:
    return "/".join(map(str, ("action", *path)))


class Deployed(nn.Module):
    """The greedy policy. Every input and output has a batch dimension first."""

    def __init__(self, model: ActorCritic) -> None:
        super().__init__()
        self.model, spaces = model, model.spaces
        private = spaces.leaves_under(model.architecture.critic_keys, "--critic-keys")
        self.leaves = [leaf for leaf in spaces.leaves if leaf not in private]
        self.legal = LegalActions(spaces)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        spaces = self.model.spaces
        typed = {leaf.key: inputs[leaf.key].to(_torch_type(leaf.dtype)) for leaf in self.leaves}
        typed |= {MASK: inputs[MASK]} if spaces.masked else {}
        typed |= {"core_state": inputs["state"]} if self.model.is_recurrent else {}
        outputs, state = self.model.outputs(typed)
        results = self.legal(outputs)
        return results if state is None else results | {"next_state": state}


class LegalActions(nn.Module):
    """From a batch of a network's outputs to the most likely value of each leaf of the action."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._spaces = spaces
        self.parts = nn.ModuleList(
            (_Clipped if isinstance(space, Box) else _Chosen)(space) for _, space in spaces.action_parts
        )

    def forward(self, outputs: Tensor) -> dict[str, Tensor]:
        spaces = self._spaces
        pieces = outputs.split([*spaces.choices, *[1] * spaces.continuous], 1)
        logits, means = iter(pieces[: len(spaces.choices)]), iter(pieces[len(spaces.choices) :])
        results = {}
        for (path, space), part in zip(spaces.action_parts, self.parts, strict=True):
            columns = [
                next(means) if isinstance(space, Box) else next(logits).argmax(1, keepdim=True)
                for _ in range(math.prod(space.shape))
            ]
            values = torch.cat(columns, 1).reshape(-1, *space.shape)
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
        return indices + self.start


def _torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
