"""`--best-by`: a figure to make the most or the least of, and limits that others must keep."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from toolkit.errors import InputError

_LIMIT = re.compile(r"(last:\s*)?(.+?)\s*([<>])=?\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE)


class Limit(NamedTuple):
    figure: str
    is_upper: bool
    bound: float
    is_of_last_step: bool = False

    def __str__(self) -> str:
        name = "last:" * self.is_of_last_step + self.figure
        return f"{name}{'<=' if self.is_upper else '>='}{self.bound!r}".removesuffix(".0")

    @property
    def is_on_a_sum(self) -> bool:
        """The last step's cost alone would let nearly any policy keep the limit."""
        is_ours = self.figure == "length" or self.figure.partition("_")[0] == "return"
        return self.is_upper and not (self.is_of_last_step or is_ours)

    def is_kept(self, figures: Mapping[str, Any]) -> bool:
        """A figure that is missing keeps no limit."""
        if not isinstance(value := figures.get(self.figure), int | float):
            return False
        return value <= self.bound if self.is_upper else value >= self.bound


class Criterion(NamedTuple):
    aim: str
    limits: list[Limit]

    def __str__(self) -> str:
        return ",".join([self.aim, *map(str, self.limits)])


def criterion(best_by: str) -> Criterion:
    if not {"<", ">"} & set(best_by):
        return Criterion(best_by, [])
    parts = [part.strip() for part in re.split("[,;]", best_by) if part.strip()]
    matches = [match for part in parts if (match := _LIMIT.fullmatch(part))]
    aims = [part for part in parts if not _LIMIT.fullmatch(part)]
    if len(aims) > 1 or any(re.search(r"[<>]|^\d", aim) for aim in aims):
        raise InputError(
            f"--best-by takes a figure and limits, as in 'success,cost<=2.5', with a point as the decimal "
            f"mark, not {best_by!r}."
        )
    limits = [Limit(match[2], match[3] == "<", float(match[4]), bool(match[1])) for match in matches]
    return Criterion(aims[0] if aims else "return", limits)
