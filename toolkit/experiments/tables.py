"""Tables in which a user's text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from toolkit.errors import printable


def aligned(rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_not_a_formula(cell) for cell in row] for row in rows)
    return text.getvalue()


def _not_a_formula(cell: Any) -> Any:
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky else cell
