"""Tables in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from toolkit.errors import printable

_IN_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {letter: f"{{{letter}}}" for letter in "[]*"}
_IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def aligned(rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_not_a_formula(cell) for cell in row] for row in rows)
    return text.getvalue()


def as_markdown(rows: Sequence[Sequence[str]], caption: Sequence[str]) -> str:
    header, *body = ([_in_markdown(cell) for cell in row] for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---", *["---:"] * len(header[1:])], *body]]
    return "\n".join([*lines, "", *map(_in_markdown, caption), ""])


def as_latex(rows: Sequence[Sequence[str]], caption: Sequence[str]) -> str:
    header, *body = (" & ".join(map(_in_latex, row)) + r" \\" for row in rows)
    comments = [f"% {_in_latex(line)}" for line in [*caption, "It needs the booktabs package."]]
    begin = rf"\begin{{tabular}}{{l{'r' * len(rows[0][1:])}}}"
    lines = [*comments, begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, ""])


def _in_markdown(text: str) -> str:
    """Not every Markdown takes a backslash before every sign, but all take a character's number."""
    signs = r"[][\\`*<>|&$~@{}]|:(?=\S)|(?<=www)\."
    return re.sub(signs, lambda sign: f"&#{ord(sign[0])};", printable(text)).replace("_", r"\_")


def _in_latex(text: str) -> str:
    escaped = "".join(_IN_LATEX.get(letter, letter) for letter in printable(text))
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)


def _not_a_formula(cell: Any) -> Any:
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky else cell
