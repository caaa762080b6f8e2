"""Fitted Q evaluation: what a policy would earn, from a log alone."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import functional

from toolkit.errors import InputError
from toolkit.logs.support import untried_share
from toolkit.models import Agent
from toolkit.models.actor import Actor
from toolkit.parallel.watchdog import beat
from toolkit.spaces import MASK, Spaces, choice_counts
from toolkit.spaces.game import GameSpaces
from toolkit.spaces.joint import TeamSpaces

LEAST_EPISODES, MOST_UNTRIED = 10, 0.25
_MEMBERS, _WIDTH, _MINIBATCH, _STUDENTS_T = 6, 64, 256, 2.57
_FIRST_UPDATES, _LEAST_BACKUPS, _UPDATES_A_BACKUP = 400, 40, 25


class _Steps(NamedTuple):
    """`now`, `chosen` and `after` are states with an action: the logged one, and then the policy's."""

    now: Tensor
    chosen: Tensor
    after: Tensor
    rewards: Tensor
    discounts: Tensor
    episodes: Tensor
    times: Tensor


def can_be_estimated(agent: Agent) -> bool:
    return not (
        agent.state_size or agent.spaces.has_images or isinstance(agent.spaces, TeamSpaces | GameSpaces)
    )


def estimate(
    agent: Agent, log: TensorDict, gamma: float, sample: bool = False, seed: int = 0
) -> dict[str, Any]:
    """Returns are discounted, from an episode's start to its end or to the longest that the log has."""
    spaces = agent.spaces
    if not can_be_estimated(agent):
        raise InputError(
            "A log can judge only one agent that has no memory and no images. Play it in an --env."
        )
    generator = torch.Generator().manual_seed(seed)
    steps = _steps(agent, log, gamma, np.random.default_rng(seed) if sample else None)
    actions = spaces.output_width
    states, logged, chosen = steps.now[:, : -actions - 1], steps.now[:, -actions:], steps.chosen[:, -actions:]
    untried = untried_share(states, logged, chosen, sum(spaces.choices), generator)
    found: dict[str, Any] = dict.fromkeys(("estimate", "estimate_low", "estimate_high"))
    count = int(steps.episodes[-1]) + 1
    found |= {"logged": _logged(log, steps, gamma), "untried": untried, "episodes": count, "gamma": gamma}
    if count < LEAST_EPISODES:
        return found | {"why_not": f"the log has {count} episodes, and it takes {LEAST_EPISODES}"}
    if untried > MOST_UNTRIED:
        return found | {
            "why_not": f"in {untried:.0%} of the steps the policy picks what the log has hardly tried"
        }
    with torch.enable_grad():
        values = _fit(steps, gamma, generator)
    middle, reach = float(values.mean()), _STUDENTS_T * float(values.std())
    return found | {"estimate": middle, "estimate_low": middle - reach, "estimate_high": middle + reach}


def _steps(agent: Agent, log: TensorDict, gamma: float, noise: np.random.Generator | None) -> _Steps:
    spaces, after = agent.spaces, log["next"]
    episodes = log["is_init"].flatten().cumsum(0) - 1
    times = torch.arange(len(log)) - log["is_init"].flatten().nonzero().flatten()[episodes]
    # Like the logged return, the estimate stops at the time limit, so the critic has to know the time.
    limit = int(times.max()) + 1
    is_limited = bool((after["truncated"].flatten() & (times == limit - 1)).any())
    ends = after["terminated"].flatten() | (times == limit - 1) & is_limited
    now, later = _states(log, spaces), _states(after, spaces)
    mean, spread = now.mean(0), now.std(0, correction=0).clamp_min(1e-30)
    logged = _coded(log["action"], spaces)
    middle, reach = logged.mean(0), logged.std(0, correction=0).clamp_min(1e-30)
    choices = sum(spaces.choices)
    middle[:choices], reach[:choices] = 0, 0.5

    def row(states: Tensor, time: Tensor, actions: Tensor) -> Tensor:
        clock = is_limited * (3 * time[:, None] / limit - 1.5)
        return torch.cat([(states - mean) / spread, clock, (actions - middle) / reach], 1).clamp(-10, 10)

    chosen, next_chosen = (_coded(_act(agent, side, noise), spaces) for side in (log, after))
    rows = row(now, times, logged), row(now, times, chosen), row(later, times + 1, next_chosen)
    return _Steps(*rows, after["reward"].flatten(), gamma * ~ends, episodes, times)


def _states(side: TensorDict, spaces: Spaces) -> Tensor:
    parts = []
    for leaf in spaces.leaves:
        values = side[leaf.key].reshape(len(side), -1)
        if leaf.kind == "discrete":
            values = _one_hot(values - torch.as_tensor(leaf.space.start).flatten(), choice_counts(leaf.space))
        parts.append(values.float())
    return torch.cat(parts, 1)


def _one_hot(indices: Tensor, counts: list[int]) -> Tensor:
    codes = [functional.one_hot(indices[:, i].long(), count) for i, count in enumerate(counts)]
    return torch.cat([indices[:, :0], *codes], 1).float()


def _coded(actions: Tensor, spaces: Spaces) -> Tensor:
    values = actions[:, len(spaces.choices) :].float().clamp(*map(torch.from_numpy, spaces.limits))
    return torch.cat([_one_hot(actions, spaces.choices), values], 1)


def _act(agent: Agent, side: TensorDict, noise: np.random.Generator | None) -> Tensor:
    keys = [*(leaf.key for leaf in agent.spaces.leaves), *[MASK] * agent.spaces.masked]
    actions = []
    for part in side.split(4_096):
        actions.append(Actor(agent, len(part)).play({key: part[key].numpy().copy() for key in keys}, noise))
    return torch.from_numpy(np.concatenate(actions))


def _logged(log: TensorDict, steps: _Steps, gamma: float) -> float:
    """Step by step over the episodes that got so far, so that one which was cut early does not lower it."""
    present = torch.bincount(steps.times).double()
    paid = torch.bincount(steps.times, steps.rewards.double()) / present
    goes_on = 1 - torch.bincount(steps.times, log["next", "terminated"].flatten().double()) / present
    weights = torch.cat([torch.ones(1), (gamma * goes_on).cumprod(0)[:-1]])
    return float(weights @ paid)


def _fit(steps: _Steps, gamma: float, generator: torch.Generator) -> Tensor:
    """Each member's estimate. It has its own resample of the episodes, and its own first weights."""
    count = int(steps.episodes[-1]) + 1
    draws = torch.randint(count, (_MEMBERS, count), generator=generator)
    shares = torch.zeros(_MEMBERS, count).scatter_add_(1, draws, torch.ones(_MEMBERS, count))
    pools = [torch.repeat_interleave(own[steps.episodes].long()) for own in shares]
    returns = _returns_to_go(steps)
    middle, size = float(returns.mean()), float(returns.std(correction=0)) or 1.0
    horizon = min(float(steps.times.max()) + 1, 3 / max(1 - gamma, 1e-3))
    bounds = [
        own * min(horizon, 1 / max(1 - gamma, 1e-9))
        for own in (steps.rewards.min().clamp(max=0), steps.rewards.max().clamp(min=0))
    ]
    sizes = [steps.now.shape[1], _WIDTH, _WIDTH, 1]
    layers = [
        (torch.randn(_MEMBERS, inputs + 1, outputs, generator=generator) / math.sqrt(inputs)).requires_grad_()
        for inputs, outputs in itertools.pairwise(sizes)
    ]
    optimizer = torch.optim.Adam(layers, 3e-3)

    def values(rows: Tensor) -> Tensor:
        for layer in layers:
            rows = torch.baddbmm(layer[:, -1:], rows, layer[:, :-1])
            rows = rows if layer is layers[-1] else rows.relu()
        return middle + size * rows.squeeze(-1)

    backups = max(_LEAST_BACKUPS, int(horizon))
    first_rounds = _FIRST_UPDATES // _UPDATES_A_BACKUP  # on the logged returns, which are near the answer
    for backup in range(-first_rounds, backups):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - backup / backups))
        shape = (_UPDATES_A_BACKUP * _MINIBATCH,)
        picked = torch.stack([own[torch.randint(len(own), shape, generator=generator)] for own in pools])
        with torch.no_grad():
            later = values(steps.after[picked]).clamp(*bounds)
            targets = (
                returns[picked] if backup < 0 else steps.rewards[picked] + steps.discounts[picked] * later
            )
        for rows, wanted in zip(
            steps.now[picked].split(_MINIBATCH, 1), targets.split(_MINIBATCH, 1), strict=True
        ):
            optimizer.zero_grad()
            ((values(rows) - wanted) / size).square().mean().backward()
            optimizer.step()
        beat()
    with torch.no_grad():
        starts = steps.chosen[steps.times == 0].expand(_MEMBERS, -1, -1)
        return (values(starts) * shares).sum(1) / count


def _returns_to_go(steps: _Steps) -> Tensor:
    discounts = (steps.discounts * (steps.times.roll(-1) > 0)).tolist()
    returns, total = steps.rewards.tolist(), 0.0
    for row in reversed(range(len(returns))):
        total = returns[row] = returns[row] + discounts[row] * total
    return torch.tensor(returns)
