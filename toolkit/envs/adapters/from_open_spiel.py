"""An OpenSpiel game, played in turns."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from toolkit.envs.adapters.turns import Turns
from toolkit.errors import InputError, suggest
from toolkit.spaces import Spaces
from toolkit.spaces.game import GameSpaces
from toolkit.spaces.open_spiel import is_hidden, tensor_name


def load_game(name: str, **parameters: Any) -> Any:
    """`name` may have parameters too, as in `kuhn_poker(players=3)`."""
    import pyspiel

    short = name.partition("(")[0]
    if short not in (known := pyspiel.registered_names()):
        raise InputError(f"OpenSpiel has no game {short!r}.{suggest(short, known)}")
    try:
        given = pyspiel.game_parameters_from_string(name) | parameters
        game = pyspiel.load_game(given.pop("name"), given)
    except (pyspiel.SpielError, TypeError) as error:
        raise InputError(f"OpenSpiel cannot make {name}: {str(error).strip().splitlines()[0]}") from None
    is_simultaneous = game.get_type().dynamics == pyspiel.GameType.Dynamics.SIMULTANEOUS
    return pyspiel.convert_to_turn_based(game) if is_simultaneous else game


def is_open_spiel(game: Any) -> bool:
    return hasattr(game, "new_initial_state") and hasattr(game, "num_distinct_actions")


class FromOpenSpiel(Turns):
    def __init__(self, game: Any, spaces: GameSpaces | None, trains: bool) -> None:
        self._game, self._tensor = game, tensor_name(game)
        super().__init__(spaces or self._spaces_of(game), trains)
        self._pays_at_the_end = game.get_type().reward_model.name == "TERMINAL"

    def _spaces_of(self, game: Any) -> GameSpaces:
        seen = Box(-np.inf, np.inf, (getattr(game, f"{self._tensor}_size")(),))
        own = Spaces(seen, Discrete(game.num_distinct_actions()), masked=True)
        return GameSpaces({f"player_{seat}": own for seat in range(game.num_players())}, is_hidden(game))

    @functools.cached_property
    def _observer(self) -> Any:
        """It writes to one array, which is several times faster than the list that a state gives."""
        import pyspiel
        from open_spiel.python.observation import make_observation

        recalls = self._tensor == "information_state_tensor"
        return make_observation(
            self._game, pyspiel.IIGObservationType(perfect_recall=True) if recalls else None
        )

    def begin(self) -> None:
        self.state, self._paid = self._game.new_initial_state(), self._zeros
        self._leave_to_chance()

    def move(self, action: int) -> tuple[Sequence[float], bool, bool]:
        self.state.apply_action(action)
        has_ended = self._leave_to_chance()
        if self._pays_at_the_end and not has_ended:
            return self._zeros, False, False
        before, self._paid = self._paid, self.state.returns()
        return [now - then for now, then in zip(self._paid, before, strict=True)], has_ended, False

    def view(self) -> tuple[Any, np.ndarray]:
        self._observer.set_from(self.state, self.mover)
        mask = np.zeros(self.spaces.choices[0], bool)
        mask[self.state.legal_actions()] = True
        return self._observer.tensor.copy(), mask

    def text(self, seat: int, shows_all: bool = False) -> str:
        kind = self._game.get_type()
        if shows_all or not self.spaces.is_hidden:
            return str(self.state)
        if kind.provides_information_state_string:
            return self.state.information_state_string(seat)
        return self.state.observation_string(seat) if kind.provides_observation_string else ""

    def move_name(self, action: int) -> str:
        return self.state.action_to_string(self.mover, action)

    def _leave_to_chance(self) -> bool:
        """Until a player is to move. Returns whether the game has ended."""
        state = self.state
        while state.is_chance_node():
            left = self.np_random.random()
            for outcome, chance in state.chance_outcomes():  # noqa: B007
                if (left := left - chance) < 0:
                    break
            state.apply_action(outcome)
        self.mover = max(0, state.current_player())
        return state.is_terminal()
