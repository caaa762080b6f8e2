"""Evaluating a game's policy: it plays random moves and earlier checkpoints, and is given a rating."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.envs import EnvSource
from toolkit.models import Players
from toolkit.run.evaluation import as_baseline, summarize
from toolkit.run.games import Entrant, Games, play_games, usual_opening

LADDER = "evaluation.ladder"
_MOST_RUNGS, _ELO = 5, 400 / np.log(10)
_LUCK = 3  # standard errors


class Ladder:
    """Earlier checkpoints, spread over the run. Each keeps the rating that it was given."""

    def __init__(self) -> None:
        self._rungs: list[dict[str, Any]] = []

    def scores(
        self,
        players: Players,
        frames: int,
        source: EnvSource,
        count: int,
        seed: int,
        sample: bool,
        timeout: float,
    ) -> dict[str, Any]:
        """The returns are those against random moves, or beside itself where all seats are paid alike."""
        own, earlier = Entrant(players, sample), Entrant(copy.deepcopy(players), sample)

        def against(rival: Entrant) -> Games:
            return play_games(own, rival, source, count, seed, usual_opening(own, rival), timeout)

        played, ratings = [against(Entrant())], [0.0]
        if _is_paid_alike(played[0]):
            together = play_games(own, own, source, count, seed, 0, timeout)
            if _is_paid_alike(together) and (together.returns.any() or played[0].returns.any()):
                return _summary(together) | {"rating": float(together.own.mean())}
        for rung in (rung for rung in self._rungs if rung["frames"] < frames):
            earlier.agent.load_state_dict(rung["weights"], strict=False)  # type: ignore[union-attr]
            played.append(against(earlier))
            ratings.append(rung["rating"])
        edges = [games.own - games.others.mean(1) for games in played]
        stake = max([*(abs(own).max() for own in edges), *(rung["stake"] for rung in self._rungs)])
        self._stake = float(stake)
        points = [0.5 + own / (2 * stake or 1) for own in edges]
        if players.samples:
            found = rating_beyond_luck(points, ratings)
        else:
            found = rating([own.mean() for own in points], ratings, len(points[0]))
        figures = {name: count / len(points[0]) for name, count in played[0].tally.items()}
        return _summary(played[0]) | {"rating": found} | figures

    def add(self, players: Players, frames: int, scores: Mapping[str, Any]) -> None:
        """After `scores`. If there is no room, the rung that leaves the least gap goes, but not the best."""
        if "wins" not in scores:
            return
        rung = {
            "frames": frames,
            "rating": scores["rating"],
            "stake": self._stake,
            "weights": players.weights(),
        }
        self._rungs = [*(own for own in self._rungs if own["frames"] < frames), rung]
        if len(self._rungs) > _MOST_RUNGS:
            places = np.array([0, *(own["frames"] for own in self._rungs)])
            gaps, ratings = places[2:] - places[:-2], [own["rating"] for own in self._rungs]
            leader = max(range(len(ratings)), key=lambda index: (ratings[index], index))
            del self._rungs[min(set(range(len(gaps))) - {leader}, key=lambda index: gaps[index])]

    def state_dict(self) -> dict[str, Any]:
        return {"rungs": self._rungs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rungs = list(state["rungs"])


def rating(shares: list[float], rivals: list[float], games: int) -> float:
    """The Elo rating that expects these shares of the points. One more draw with each keeps it finite."""
    points = ((games * np.array(shares) + 0.5) / (games + 1)).sum()
    low, high = min(rivals) - 10_000, max(rivals) + 10_000
    while high - low > 1e-3:
        middle = (low + high) / 2
        expected = (1 / (1 + np.exp((np.array(rivals) - middle) / _ELO))).sum()
        low, high = (middle, high) if expected < points else (low, middle)
    return round(float(low + high) / 2, 2) + 0.0


def rating_beyond_luck(points: list[np.ndarray], rivals: list[float]) -> float:
    """Under each rival that clearly beat it, or else at least level with all. `points` has each game's.

    Where information is hidden, the policy that is hardest to exploit only draws with sound rivals, and takes
    less than others from weak ones. So a mean over the rivals would favour a policy that is easy to exploit.
    """
    beaten: list[float] = []
    others: list[float] = []
    for own, rival in zip(points, rivals, strict=True):
        lead, luck = own.mean() - 0.5, _LUCK * own.std() / np.sqrt(len(own))
        clear = np.sign(lead) * max(0, abs(lead) - luck)
        (beaten if clear < 0 else others).append(rating([0.5 + clear], [rival], len(own)))
    return min(beaten) if beaten else max(others)


def random_games(source: EnvSource, count: int, seed: int, timeout: float) -> dict[str, Any]:
    """What random moves earn against each other, as a mean over the seats."""
    games = play_games(Entrant(), Entrant(), source, count, seed, 0, timeout)
    return as_baseline(
        _summary(games._replace(returns=games.returns.mean(1, keepdims=True), side=0 * games.side))
    )


def _is_paid_alike(games: Games) -> bool:
    return not np.ptp(games.returns, axis=1).any()


def _summary(games: Games) -> dict[str, Any]:
    return summarize(
        [
            {"return": own, "length": n}
            for own, n in zip(games.own.tolist(), games.lengths.tolist(), strict=True)
        ]
    )
