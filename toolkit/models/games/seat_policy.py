"""A game's policies as a user deploys them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from toolkit.errors import InputError
from toolkit.models.games.players import Players
from toolkit.models.policy import Policy
from toolkit.spaces import MASK, Spaces
from toolkit.spaces.open_spiel import tensor_name


class SeatPolicy(Policy):
    """Takes what the player to move sees. Where seats differ, its shape says whose policy answers."""

    def __init__(self, players: Players, seed: int | None = None, seat: Any = None) -> None:
        models = list(players.policies.values()) if seat is None else [players.policy_of(seat)]
        self._samples = players.samples
        super().__init__(models[0], seed)
        self._policies, self._seats = [Policy(model, seed) for model in models], list(players.spaces.seats)
        by_model = dict(zip(models, self._policies, strict=True))
        self._of_seat = [by_model.get(players.policy_of(name), self._policies[0]) for name in self._seats]

    def reset(self, rows: Any = None) -> None:
        for policy in self._policies:
            policy.reset(rows)

    def act(self, observation: Any, mask: Any = None, sample: bool | None = None) -> Any:
        policy, observation, mask = self._whose(observation, mask)
        return policy.act(observation, mask, self._samples if sample is None else sample)

    def act_batch(self, observations: Any, masks: Any = None, sample: bool | None = None) -> Any:
        if len(self._policies) > 1:
            raise self._needs_seat()
        _require_mask(self._agent.spaces, masks)
        return self._policies[0].act_batch(observations, masks, self._samples if sample is None else sample)

    def probabilities(self, observation: Any, mask: Any = None) -> np.ndarray:
        policy, *seen = self._whose(observation, mask)
        return policy.probabilities(*seen)

    def value(self, observation: Any, mask: Any = None) -> float:
        policy, *seen = self._whose(observation, mask, needs_mask=False)
        return policy.value(*seen)

    def _whose(self, observation: Any, mask: Any, needs_mask: bool = True) -> tuple[Policy, Any, Any]:
        takes_dicts = any(own._agent.spaces.mask_in_observation for own in self._policies)
        if hasattr(observation, "legal_actions_mask"):
            seen, mask = _of_open_spiel(observation)
            return self._of_seat[observation.current_player()], seen, mask
        if not takes_dicts and isinstance(observation, Mapping) and set(observation) == {"observation", MASK}:
            observation, mask = observation["observation"], observation[MASK]
        fitting = self._policies
        if len(fitting) > 1:
            fitting = [own for own in fitting if _fits(own._agent.spaces, observation, mask)]
        if len(fitting) != 1:
            raise self._needs_seat()
        if needs_mask:
            _require_mask(fitting[0]._agent.spaces, mask)
        return fitting[0], observation, mask

    def _needs_seat(self) -> InputError:
        return InputError(
            "The seats have their own policies, and this does not show whose turn it is. Give load_policy "
            f"a seat: {', '.join(self._seats)}."
        )


def _require_mask(spaces: Spaces, mask: Any) -> None:
    if mask is None and spaces.masked and not spaces.mask_in_observation:
        raise InputError("Not every move is legal in this game. Pass the mask beside the observation.")


def _fits(spaces: Spaces, observation: Any, mask: Any) -> bool:
    with suppress(InputError):
        spaces.check_observation(observation)
        mask = observation.get(MASK, mask) if spaces.mask_in_observation else mask
        return mask is None or len(mask) == spaces.options
    return False


def _of_open_spiel(state: Any) -> tuple[Any, Any]:
    if state.current_player() < 0:
        raise InputError(
            "No single player is to move in this state. If they move at once, make the game with "
            "pyspiel.convert_to_turn_based, as training did."
        )
    return getattr(state, tensor_name(state.get_game()))(), state.legal_actions_mask()
