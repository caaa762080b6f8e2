"""`toolkit match`: one run's policy against another's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolkit.config.fields import Setting
from toolkit.config.toml import from_stored
from toolkit.errors import InputError, notice, printable
from toolkit.experiments.tables import aligned
from toolkit.parallel.isolation import process_kept
from toolkit.run.games import Entrant, Games, play_games, sides_of, usual_opening
from toolkit.run.loading import Code, in_evaluation, open_to_play, require_fit, stored_model, with_own_code
from toolkit.run.threads import torch_threads
from toolkit.store.folder import open_checkpoint

_Z = 1.96  # for 95%


@dataclass(frozen=True)
class Match:
    """How the first policy did. `toolkit match --json` prints these fields.

    Attributes:
        games: How many were played, an equal number from each side.
        wins: Those in which it earned more than every other side.
        draws: Those in which it tied with the best of them.
        losses: The rest.
        score: How often it earned more than another side, with a half for a tie. An even match gives 0.5.
        score_low: With `score_high`, Wilson's 95% interval.
        return_mean: What it earned in a game, which is the measure where stakes vary.
        return_low: With `return_high`, a 95% interval.
        opening: How many random moves each game began with.
        sides: For each side that it took, its `games`, `wins`, `draws`, `losses` and `return_mean`.
    """

    games: int
    wins: int
    draws: int
    losses: int
    score: float
    score_low: float
    score_high: float
    return_mean: float
    return_low: float
    return_high: float
    opening: int
    sides: dict[str, dict[str, Any]]

    def __str__(self) -> str:
        table = [["As", "Games", "Wins", "Draws", "Losses", "Return"]]
        for name, own in [*self.sides.items(), ("any side", vars(self))]:
            counts = (f"{own[key]:,}" for key in ("games", "wins", "draws", "losses"))
            table.append([printable(name), *counts, f"{own['return_mean']:.4g}"])
        lines = [
            aligned(table),
            f"Score: {self.score:.1%} ({self.score_low:.1%} to {self.score_high:.1%}), where 50% is even",
            f"Return: {self.return_mean:.4g} ({self.return_low:.4g} to {self.return_high:.4g})",
        ]
        return "\n".join(lines + [f"Each game began with {self.opening} random moves."] * bool(self.opening))


def match(
    run: str | Path,
    other: str | Path,
    *,
    games: int = 1_000,
    seed: int = 0,
    sample: bool | None = None,
    opening: int | None = None,
    checkpoint: Literal["last", "best"] = "last",
    env: str | Callable[..., Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    network: Code | None = None,
    encoder: Code | None = None,
    trust_code: bool = False,
) -> Match:
    """Play `run` from each side of its game in turn, with `other` on all the rest.

    Both are runs of `selfplay`, or of `mappo`, and `other` may be `"random"`. If neither samples its moves,
    a game begins with two random ones, or with `opening`.
    """
    if run == "random":
        raise InputError("The first names the game, so it must be a run. Swap the two.")
    games = Setting("games", int, None, least=1, most=10_000_000).check(games)
    opening = Setting("opening", int | None, None, least=0).check(opening)
    code = {"network": network, "encoder": encoder}
    given = code | {
        "env": env,
        "env_kwargs": env_kwargs,
        "max_episode_steps": max_episode_steps,
        "seed": seed,
    }
    changes, is_trusted = with_own_code(run, given, trust_code)
    model, source, settings = open_to_play(open_checkpoint(run, checkpoint), run, changes, "cpu", is_trusted)
    names = list(sides_of(source.spaces))
    first, second = Entrant(model, model.samples if sample is None else sample), Entrant()
    if not (isinstance(other, str) and other.lower() == "random"):
        stored = open_checkpoint(other, checkpoint)
        try:
            require_fit(source, stored)
        except InputError:
            raise InputError(
                f"{other} was trained on another game than {source.name}, or by another recipe."
            ) from None
        theirs = in_evaluation(from_stored(stored["config"]))
        if isinstance(settings["env"], str) and any(
            theirs[key] != settings[key] for key in ("env", "env_kwargs")
        ):
            notice(
                f"warning: this plays {settings['env']} with {settings['env_kwargs']}, and the rival was "
                f"trained on {theirs['env']} with {theirs['env_kwargs']}."
            )
        rival = stored_model(stored, other, "cpu", *with_own_code(other, code, trust_code))
        second = Entrant(rival, rival.samples if sample is None else sample)
    opening = usual_opening(first, second) if opening is None else opening
    with process_kept(), torch_threads(1):
        played = play_games(first, second, source, games, settings["seed"], opening, settings["env_timeout"])
    return judged(played, names, opening)


def judged(played: Games, names: list[str], opening: int) -> Match:
    whole = _tally(played)
    count, mean = whole["games"], whole["return_mean"]
    score = float(played.comparisons.mean() + 1) / 2
    pull = _Z**2 / count
    middle = (score + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * score * (1 - score) + pull**2 / 4) / (1 + pull)
    # A deal is played from every side, so deals are what is independent.
    deals = played.own.reshape(len(names), -1).mean(0)
    spread = deals if len(deals) > 1 else played.own
    error = _Z * float(spread.std(ddof=1)) / math.sqrt(len(spread))
    sides = {name: _tally(Games(*(own[played.side == i] for own in played))) for i, name in enumerate(names)}
    return Match(
        **whole,
        score=score,
        score_low=max(0.0, middle - reach),
        score_high=min(1.0, middle + reach),
        return_low=mean - error,
        return_high=mean + error,
        opening=opening,
        sides=sides,
    )


def _tally(played: Games) -> dict[str, Any]:
    return {"games": len(played.side), **played.tally, "return_mean": float(played.own.mean())}
