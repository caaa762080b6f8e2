"""The base of a game's config. It lies above the other bases, because it asks the game for its preset."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from toolkit.config.bases import CollectorConfig
from toolkit.config.budget import share_of_frames
from toolkit.config.groups import StopOn
from toolkit.config.learning_groups import GameSettings
from toolkit.config.presets import presets_of
from toolkit.envs import EnvSource
from toolkit.errors import InputError

_PERFECT = "perfect"


@dataclass(frozen=True, kw_only=True)
class GameConfig(CollectorConfig, GameSettings):
    """A `CollectorConfig` for a recipe that trains `Players` on a turn-based game."""

    without: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("shared_std", "squash_mean", "log_std", "log_std_scale", "scale_actions", "scale_near_bounds"),
        "a game's moves are discrete",
    )

    best_by: str = "rating"
    stop_on: StopOn = "eval"
    eval_episodes: int = 400
    eval_every: int = share_of_frames(0.1, 1_000_000)
    save_every: int = share_of_frames(0.1, 1_000_000)

    @classmethod
    def _preset_for_kind(cls, given: Mapping[str, Any]) -> str:
        if _PERFECT not in presets_of(cls.presets or cls.recipe, cls._script):
            return "none"
        with suppress(InputError):  # the run says what is wrong with the env
            plain = cls(**{**given, "preset": "none"})
            if (game := EnvSource.from_settings(vars(plain)).game) and not plain.is_hidden(game):
                return _PERFECT
        return "none"
