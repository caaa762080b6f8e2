"""`--encoder matching`: it looks for each column of a goal picture in the present view."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Dict
from torch import Tensor, nn
from torch.nn import functional

_SHAPES, _OUTLINE, _VOTES = 16, 4, 64  # numbers for each column
_FIRST_SHARPNESS = 20.0  # colours that differ by a twentieth begin as half a match
_PACE = 5.0  # of the sharpness, which has further to go than a weight has


class Matching(nn.Module):
    """A plain network would have to learn by heart which pictures go together. This is told what is alike.

    Each matched pair of columns votes, from where the two lie and what they show, on where the goal is.
    """

    places: Tensor
    actions: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        if not isinstance(space, Dict) or space.keys() != {"view", "goal", "last_action"}:
            raise ValueError("matching takes view, goal and last_action, as toolkit/Rooms-v0 gives them")
        rows, columns, channels = space["view"].shape or ()
        self.column, self.neighbours = _linear(rows * channels, _SHAPES), _linear(3 * _SHAPES, _SHAPES)
        self.colours = nn.Parameter(torch.eye(channels) - 1 / channels)  # at first blind to brightness
        self.sharpness = nn.Parameter(torch.tensor(math.log(_FIRST_SHARPNESS) / _PACE))
        self.vote, self.outline = _linear(2 * _SHAPES + 3, _VOTES), _linear(_SHAPES, _OUTLINE)
        self.register_buffer("places", torch.linspace(-2, 2, columns)[:, None], persistent=False)
        self.register_buffer("actions", torch.arange(int(vars(space["last_action"])["n"])), persistent=False)

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        view, view_colours = self._columns(observation["view"])
        goal, goal_colours = self._columns(observation["goal"])
        likeness = _one_plus_squared_distances(goal_colours, view_colours).reciprocal().square()
        places = self.places.expand(view.shape[0], -1, -1)
        total = likeness.sum(-1, keepdim=True)
        found = likeness @ torch.cat([view, places], -1) / (total + 0.02)
        trust = total / (total + 1)
        votes = self.vote(torch.cat([goal, places, trust, found], -1)).relu()
        verdict = (trust.mT @ votes).flatten(1) / (trust.sum(1) + 1)
        seen = likeness.sum(1)
        parts = [2 * verdict, seen / (seen + 1), trust.mean(1)]
        parts += [self.outline(columns).flatten(1) / 2 for columns in (view, goal)]
        return torch.cat([*parts, 3.0 * (observation["last_action"][:, None] == self.actions)], -1)

    def _columns(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        """What each column shows with its neighbours, and its colour at the horizon."""
        pixels, middle = picture.float() / 255, picture.shape[1] // 2
        own = self.column(4 * pixels.transpose(1, 2).flatten(2) - 2).relu()
        padded = functional.pad(own, (0, 0, 1, 1))
        shapes = self.neighbours(torch.cat([padded[:, :-2], own, padded[:, 2:]], -1)).relu()
        horizon = (pixels[:, middle - 1] + pixels[:, middle]) / 2
        return shapes, (horizon + 0.01).log() @ (self.colours * (_PACE * self.sharpness).exp())


def _one_plus_squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """As one product, because a difference for every pair would fill the cache."""
    ones = torch.ones_like(first[..., :1])
    left = torch.cat([first, first.square().sum(-1, keepdim=True) + 1, ones], -1)
    right = torch.cat([-2 * second, ones, second.square().sum(-1, keepdim=True)], -1)
    return (left @ right.mT).clamp(min=1)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer
