"""`--best-by`: a figure to make the most or the least of, and limits that others must keep."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from toolkit.errors import InputError

_LIMIT = re.compile(r"(.+?)\s*([<>])=?\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE)


class Limit(NamedTuple):
    figure: str
    is_upper: bool
    bound: float

    def __str__(self) -> str:
        return f"{self.figure}{'<=' if self.is_upper else '>='}{self.bound!r}".removesuffix(".0")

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
    limits = [Limit(match[1], match[2] == "<", float(match[3])) for match in matches]
    return Criterion(aims[0] if aims else "return", limits)
