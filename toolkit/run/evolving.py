"""Bringing a population's changed settings into a fork's saved state, such as an optimiser's rate."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

Numbers = dict[str, float]


def numbers_in(states: Mapping[str, Any]) -> Numbers:
    """Each single float in them, by its path."""
    return {path: float(holder[key]) for path, holder, key in _places(states)}


def evolve(saved: dict[str, Any], made_then: Numbers, made_now: Numbers) -> None:
    """A number that a recipe makes otherwise under the new settings follows from them, and so is replaced."""
    for path, holder, key in _places(saved):
        then, now = made_then.get(path), made_now.get(path)
        if then is not None and now is not None and then != now:
            is_scheduled = key == "lr" and then and float(holder[key]) != then
            new = float(holder[key]) * now / then if is_scheduled else now
            holder[key] = torch.full_like(holder[key], new) if torch.is_tensor(holder[key]) else new


def _places(state: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if not isinstance(state, dict | list):
        return
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(value, float) or (
            torch.is_tensor(value) and value.is_floating_point() and not value.ndim
        ):
            yield f"{path}/{key}", state, key
        else:
            yield from _places(value, f"{path}/{key}")
