"""The spaces of a turn-based game, as those of one env in which whoever is to move acts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from toolkit.errors import InputError
from toolkit.spaces.joint import blank, groups_of
from toolkit.spaces.layout import MASK, Spaces

GAME = "game"
SEAT, SIGNALS = f"observation/{GAME}/seat", f"observation/{GAME}/signals"
# Columns of the signals. Then come each seat's reward for the last step, and whether each is out.
DRAW, IS_CLOSING = 0, 1


class GameSpaces(Spaces):
    """An observation has what the mover sees, under its group's name, and the game's own entries.

    `DRAW` is uniform, and lasts for a game. An earlier policy plays where it is small, and for one seat it
    is 1. A turn that `IS_CLOSING` only shows a seat that was cut its final observation.
    """

    def __init__(self, seats: Mapping[Any, Spaces], is_hidden: bool) -> None:
        self.ids, self.is_hidden = list(seats), is_hidden
        self.seats = {str(seat): own for seat, own in seats.items()}
        if len(self.seats) < max(2, len(seats)):
            raise InputError("A game needs two players or more, with names that differ as text.")
        for name, own in self.seats.items():
            if not isinstance(own.action_space, spaces.Discrete):
                raise InputError(
                    f"The actions of {name} are {own.action_space}. In a turn-based game they must be "
                    "Discrete, so number the moves."
                )
        self.groups = groups_of(self.seats)
        """The seats that have the same spaces, under what their names have in common."""
        self.shelves = {name: f"seen_{i}" for i, group in enumerate(self.groups.values()) for name in group}
        """Where in an observation each seat's is."""
        shown = {shelf: self.seats[name] for name, shelf in self.shelves.items()}
        self.blanks = {shelf: blank(own) for shelf, own in shown.items()}
        count = len(seats)
        self.rewards, self.is_out = slice(2, 2 + count), slice(2 + count, 2 + 2 * count)
        game = {"seat": spaces.Discrete(count), "signals": spaces.Box(-np.inf, np.inf, (2 + 2 * count,))}
        ignored = [f"{shelf}/{key}" for shelf, own in shown.items() for key in own._ignore_keys]
        ignored += [f"{shelf}/{MASK}" for shelf, own in shown.items() if own.mask_in_observation]
        observed = [(shelf, own.observation_space) for shelf, own in shown.items()]
        super().__init__(
            spaces.Dict([*observed, (GAME, spaces.Dict(game))]),
            spaces.Discrete(max(own.options for own in shown.values())),
            ignored,
            masked=True,
        )

    def seat_named(self, name: Any) -> str:
        """By its name in any letter case, or else by its number from 0."""
        known = {str(number): own for number, own in enumerate(self.seats)}
        known |= {own.casefold(): own for own in self.seats}
        if (found := known.get(str(name).strip().casefold())) is None:
            raise InputError(f"There is no seat {name!r}. The game has: {', '.join(self.seats)}.")
        return found

    def describe(self) -> dict[str, Any]:
        seats = [[seat, self.seats[str(seat)].describe()] for seat in self.ids]
        return super().describe() | {"seats": seats, "is_hidden": self.is_hidden}

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "GameSpaces":
        return cls({seat: Spaces.from_description(own) for seat, own in data["seats"]}, data["is_hidden"])
