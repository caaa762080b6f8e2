"""A CSV file as its header and the text of its columns."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.errors import InputError, warn_once

NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_ROWS_TO_JUDGE, _ROWS_AT_ONCE = 200, 10_000
_SUMMARY = re.compile(r"(?im)^((grand |sub)?totals?|sum|average|mean):?$")
_Row = tuple[int, list[str]]  # with the line that it begins on


class Cells(NamedTuple):
    """Each column is one string, with a line for each cell, which takes a tenth of the memory of a list."""

    names: list[str]
    columns: list[str]
    lines: np.ndarray
    separator: str


def read_cells(path: Path) -> Cells:
    try:
        separator = _separator(path)
        rows = _rows(path, separator)
        first = list(itertools.islice(rows, _ROWS_TO_JUDGE))
        top = _header(path, first)
        names = [] if top is None else first[top][1]
        body = iter(()) if top is None else itertools.chain(first[top + 1 :], rows)
        pieces: list[list[str]] = [[] for _ in names]
        lines = [np.zeros(0, int)]
        while some := list(itertools.islice(body, _ROWS_AT_ONCE)):
            lines.append(np.array([line for line, _ in some]))
            filled = [_as_wide_as(names, row, path) for row in some]
            for own, cells in zip(pieces, zip(*filled, strict=True), strict=True):
                own.append("\n".join(cells))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    names[:1] = [name.lstrip("# ") or name for name in names[:1]]  # as `np.savetxt` writes a header
    found = Cells(names, ["\n".join(own) for own in pieces], np.concatenate(lines), separator)
    _require_no_summary(found.columns[0] if names else "", found.lines, path)
    return found


def _require_no_summary(column: str, lines: np.ndarray, path: Path) -> None:
    """Among other words, one that comes often is a category, as in low, average and high."""
    found = list(_SUMMARY.finditer(column))
    if found and (len(found) == 1 or "total" in found[0][0].lower() or re.search(r"\d", column)):
        line = lines[column.count("\n", 0, found[0].start())]
        raise InputError(f"{path}, line {line}: {found[0][0]!r} sums up other rows. Remove it.")


def _separator(path: Path) -> str:
    """The one that splits most rows alike. The comma is tried last, as it may be a decimal mark."""
    with open(path, encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _ROWS_TO_JUDGE))

    def fit(separator: str) -> int:
        widths = Counter(len(next(csv.reader([line], delimiter=separator))) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    return max(";\t|,", key=fit)


def _rows(path: Path, separator: str) -> Iterator[_Row]:
    """All but the empty ones."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), 1
        has_begun, blank = False, None
        try:
            for row in reader:
                if reader.line_num > line:  # a cell has several lines
                    if any("\n" in cell and cell.count(separator) >= len(row) - 1 for cell in row):
                        raise csv.Error("it takes in the next row")
                    row = [" ".join(cell.split()) for cell in row]
                if any(cells := [cell.strip() for cell in row]):
                    if blank:  # it may be a step whose values are all missing
                        warn_once(
                            f"{path.name} has rows of empty cells, as on line {blank}, which are passed over"
                        )
                    has_begun |= any(map(NUMBER.fullmatch, cells)) and all(cells[1:])
                    blank = None
                    yield line, cells
                elif cells and has_begun:
                    blank = blank or line
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quote does not close with its cell ({error}). Close or remove it."
            ) from None


def _header(path: Path, rows: Sequence[_Row]) -> int | None:
    """Which row has the most names, of those before the numbers. A title is narrower than the table."""
    filled = [len(list(filter(None, row))) for _, row in rows]
    usual = max(set(filled), key=filled.count, default=0)
    wide = [index for index, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2))]
    numbers = {
        index: sum(bool(NUMBER.fullmatch(cell.strip("$€£%"))) for cell in rows[index][1]) for index in wide
    }
    mostly = [index for index in wide if 2 * numbers[index] >= filled[index]]
    if (first := next(iter(mostly or [index for index in wide if numbers[index]]), None)) is None:
        return None
    if not (above := [index for index in wide if index < first]):
        raise InputError(
            f"{path} has no header. Put a row of names that are not numbers above line {rows[first][0]}."
        )
    uncommented = [index for index in above if not rows[index][1][0].startswith("# ")]
    return max(uncommented or above, key=lambda index: (len(set(rows[index][1]) - {""}), index))


def _as_wide_as(names: Sequence[str], row: _Row, path: Path) -> list[str]:
    line, cells = row
    if any(cells[len(names) :]):
        raise InputError(f"{path}, line {line}: there are {len(cells)} cells under a header of {len(names)}.")
    return cells[: len(names)] + [""] * (len(names) - len(cells))
