"""`LOW:HIGH` and `LOW:HIGH:log`, as a search and a population take them."""

from contextlib import suppress
from typing import Any, NamedTuple

from toolkit.config.literals import parse_literal


class Range(NamedTuple):
    low: float
    high: float
    log: bool


def parse_range(text: Any) -> Range | None:
    with suppress(ValueError):
        low, high, *scale = (parse_literal(part.strip()) for part in str(text).lower().split(":"))
        are_numbers = {type(low), type(high)} <= {int, float}
        if are_numbers and low < high and (scale == [] or (scale == ["log"] and low > 0)):
            return Range(low, high, bool(scale))
    return None
