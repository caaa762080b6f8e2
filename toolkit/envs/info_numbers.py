"""The numbers in an env's `info`, as an episode's figures."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.errors import InputError, notice, suggest

Episode = dict[str, float]
_OUR_FIGURES = {"return", "length", "episodes", "returns", "return_mean", "return_std", "length_mean"}
_DEEPEST = 8


def entries(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested key is written `costs.holding`."""
    for key, value in info.items():
        if hasattr(value, "items") and prefix.count(".") < _DEEPEST:
            yield from entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_number(value: Any) -> float | None:
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    elif isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | np.bool_) else None


def logged_as(name: str) -> str:
    return f"info_{name}" if name in _OUR_FIGURES else name


def is_summed(name: str, keys: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{key}.") for key in keys)


class Figures:
    """For each of some envs: the sums of the `summed` keys, and the last value of any other."""

    def __init__(self, size: int, summed: Sequence[str], warns: bool) -> None:
        self.summed, self._warns = summed, warns
        self._sums: list[Episode] = [{} for _ in range(size)]
        self._seen: dict[str, float] = {}

    def reset(self, row: int) -> None:
        self._sums[row] = {}

    def add(self, row: int, info: Mapping[Any, Any]) -> None:
        sums = self._sums[row]
        for name, value in entries(info):
            if is_summed(name, self.summed) and (number := as_number(value)) is not None:
                sums[name] = sums.get(name, 0.0) + number

    def of_episode(self, row: int, info: Mapping[Any, Any]) -> Episode:
        last = {name: number for name, value in entries(info) if (number := as_number(value)) is not None}
        last = {name: number for name, number in last.items() if name.partition(".")[0] != "final_obs"}
        self._seen |= dict.fromkeys(self._sums[row], 0.0)
        # A key may come only on the steps when something happens, so its absence is a sum of 0.
        missing = [key for key in self.summed if not any(is_summed(name, [key]) for name in self._seen)]
        for key in missing if self._warns else ():
            warn_of_missing("--info-sum", key, last)
        self._warns = False
        figures = last | dict.fromkeys(missing, 0.0) | self._seen | self._sums[row]
        return {logged_as(name): value for name, value in figures.items()}


class StepNumbers:
    """The numbers under `--info-keys`, for each of some envs. A step whose info lacks a key has 0."""

    def __init__(self, keys: Sequence[str], warns: bool) -> None:
        self.keys = keys
        self.seen: set[str] = set()
        self._warns = warns

    def blank(self, size: int) -> dict[str, np.ndarray]:
        return {key: np.zeros(size, np.float32) for key in self.keys}

    def write(self, info: Mapping[Any, Any], into: Mapping[str, np.ndarray], row: int, is_last: bool) -> None:
        found = dict(entries(info))
        for key in self.keys:
            if key in found:
                if (number := as_number(found[key])) is None:
                    raise InputError(
                        f"--info-keys: info has {key}={found[key]!r:.40}, which is not one number."
                    )
                into[key][row] = number
                self.seen.add(key)
        if is_last and self._warns:
            for key in sorted(set(self.keys) - self.seen):
                warn_of_missing("--info-keys", key, found)
            self._warns = False


def warn_of_missing(flag: str, key: str, known: Iterable[str]) -> None:
    notice(f"warning: {flag} {key}: the first episode's info had no such number.{suggest(key, known)}")
