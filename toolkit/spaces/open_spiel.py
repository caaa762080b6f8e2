"""What a player of an OpenSpiel game is shown."""

from typing import Any

from toolkit.errors import InputError


def is_hidden(game: Any) -> bool:
    return game.get_type().information.name != "PERFECT_INFORMATION"


def tensor_name(game: Any) -> str:
    """Where information is hidden, a player needs all that it has seen, and not only the present."""
    kind = game.get_type()
    if kind.provides_information_state_tensor and (is_hidden(game) or not kind.provides_observation_tensor):
        return "information_state_tensor"
    if not kind.provides_observation_tensor:
        raise InputError(f"{kind.short_name} gives no tensor of what a player sees. Choose another game.")
    return "observation_tensor"
