"""Games between two policies, each of which takes every side in turn."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from toolkit.envs import EnvSource
from toolkit.envs.batch import EnvBatch
from toolkit.errors import InputError, warn_once
from toolkit.models import Agent
from toolkit.models.distribution import uniform_actions
from toolkit.parallel.isolation import env_code, generators_kept
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.parallel.watchdog import beat
from toolkit.run.evaluation import STEP_LIMIT
from toolkit.spaces import MASK, Spaces
from toolkit.spaces.game import SEAT, SIGNALS, GameSpaces
from toolkit.spaces.joint import REWARDS, TeamSpaces, stem

_GAMES_AT_ONCE, _USUAL_OPENING = 100, 2
_Choose = Callable[[EnvBatch], np.ndarray]


class Entrant(NamedTuple):
    """With no agent, it plays uniformly random legal moves."""

    agent: Agent | None = None
    samples: bool = True


class Games(NamedTuple):
    """`returns` has a column for each side, and `side` says which of them the first entrant had."""

    returns: np.ndarray
    side: np.ndarray
    lengths: np.ndarray

    @property
    def own(self) -> np.ndarray:
        return self.returns[np.arange(len(self.side)), self.side]

    @property
    def others(self) -> np.ndarray:
        is_other = np.arange(self.returns.shape[1]) != self.side[:, None]
        return self.returns[is_other].reshape(len(self.side), -1)

    @property
    def comparisons(self) -> np.ndarray:
        """With each other side: 1 for more than it, 0 for a tie, and -1 for less."""
        own = self.own[:, None]
        return np.sign(own - self.others) * ~np.isclose(own, self.others, 1e-6, 0)

    @property
    def results(self) -> np.ndarray:
        """The same with the best of them."""
        return self.comparisons.min(1)

    @property
    def tally(self) -> dict[str, int]:
        results = {"wins": 1, "draws": 0, "losses": -1}
        return {name: int(np.sum(self.results == own)) for name, own in results.items()}


def sides_of(spaces: Spaces) -> dict[str, list[int]]:
    """A game's seats. In a team, agents whose names differ only by a number, unless that is all of them."""
    if isinstance(spaces, GameSpaces):
        return {name: [seat] for seat, name in enumerate(spaces.seats)}
    if not isinstance(spaces, TeamSpaces) or len(spaces.agents) < 2:
        raise InputError("A match needs a run of selfplay or mappo. `toolkit compare` judges other runs.")
    names = list(spaces.agents)
    titles = list(map(stem, names)) if len(set(map(stem, names))) > 1 else names
    return {title: [i for i, own in enumerate(titles) if own == title] for title in titles}


def usual_opening(first: Entrant, second: Entrant) -> int:
    """Two greedy policies would play one game again and again, so their first moves are random."""
    return 0 if first.samples or second.samples else _USUAL_OPENING


def play_games(
    first: Entrant, second: Entrant, source: EnvSource, count: int, seed: int, opening: int, timeout: float
) -> Games:
    """`count` is rounded up, so that `first` plays each deal and each random opening from every side."""
    sides = list(sides_of(source.spaces).values())
    seeds = [derive_seed(seed, Stream.EVALUATION, index) for index in range(math.ceil(count / len(sides)))]
    size, parts = 1 if source.is_exclusive else min(_GAMES_AT_ONCE, len(seeds)), []
    with (
        generators_kept(first.agent.device) if first.agent else generators_kept(),
        env_code("An evaluation env", timeout),
        closing(EnvBatch(source, seeds[:size])) as envs,
    ):
        for number, side in enumerate(sides):
            for start in range(0, len(seeds), size):
                group = seeds[start : start + size]
                envs.reset(dict(enumerate(group)))
                players = [
                    _player(own, size, derive_seed(seed, Stream.EVALUATION_ACTIONS, start, role))
                    for role, own in enumerate([Entrant(), first, second])
                ]
                returns, lengths = _play_out(envs, len(group), players, side, opening, source.step_limit)
                by_side = np.stack([returns[:, own].mean(1) for own in sides], 1)
                parts.append(Games(by_side, np.full(len(group), number), lengths))
    return Games(*map(np.concatenate, zip(*parts, strict=True)))


def _player(entrant: Entrant, size: int, seed: int) -> _Choose:
    generator = np.random.default_rng(seed)
    if entrant.agent is None:
        return lambda envs: uniform_actions(envs.spaces, generator, size, envs.observations.get(MASK))
    actor = entrant.agent.acting(size)
    return lambda envs: actor.play(envs.observations, generator if entrant.samples else None, envs.is_init)


def _play_out(
    envs: EnvBatch, count: int, players: list[_Choose], side: list[int], opening: int, limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each seat's return in each game, and its length. `players` are chance, the first and the second."""
    spaces, playing = envs.spaces, np.arange(count)
    returns = np.zeros((count, sum(map(len, sides_of(spaces).values()))))
    for move in range(limit or STEP_LIMIT):
        at_random, first, second = (choose(envs) for choose in players)  # always, as each may have a memory
        actions = at_random if move < opening else np.where(_is_played_by(side, envs), first, second)
        step = envs.step(actions, playing.tolist(), reset=False)
        seen = step.observations
        returns[playing] += (
            seen[SIGNALS][:, spaces.rewards] if isinstance(spaces, GameSpaces) else seen[REWARDS]
        )[playing]
        beat()
        if not len(playing := playing[~(step.terminated | step.truncated)[playing]]):
            break
    else:
        warn_once(f"some games were cut at {STEP_LIMIT:,} moves (--max-episode-steps)")
    envs.take_episodes()
    return returns, np.array(envs.lengths[:count])


def _is_played_by(side: list[int], envs: EnvBatch) -> np.ndarray:
    """For each game if players take turns, or else for each column of an action."""
    if not isinstance(envs.spaces, TeamSpaces):
        return np.isin(envs.observations[SEAT], side)[:, None]
    agents = envs.spaces.agents.values()
    is_own = np.isin(np.arange(len(agents)), side)
    widths = [len(own.choices) for own in agents] + [own.continuous for own in agents]
    return np.repeat(np.tile(is_own, 2), widths)
