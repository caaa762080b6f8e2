"""A CSV or Parquet file as named columns of numbers."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.errors import InputError, require_extra, suggest

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
_ROWS_TO_JUDGE = 200
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|average|mean):?")
_CLOCKS = ("date", "time", "datetime", "timestamp")
_TRUTH = {"true": "1", "false": "0"}


class Columns:
    """Names match in any letter case. `numeric` are those whose cells are mostly numbers, less any date."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names, self._cells, self.lines = (_parquet if path.suffix.lower() == ".parquet" else _csv)(path)
        if not len(self.lines):
            raise InputError(f"{path} has no rows of numbers. Save it as a table with a header above them.")
        if twice := [name for name, count in Counter(map(_folded, self.names)).items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
        pairs = zip(self.names, self._cells, strict=True)
        self.numeric = [name for name, cells in pairs if _is_numeric(cells) and _folded(name) not in _CLOCKS]

    def find(self, name: str) -> str:
        known = {_folded(own): own for own in self.names}
        if _folded(name) not in known:
            hint = suggest(_folded(name), known)
            raise InputError(f"{self._path} has no column {name!r}.{hint} It has: {', '.join(self.names)}.")
        return known[_folded(name)]

    def text(self, name: str) -> list[str]:
        return list(map(str, self._cells[self.names.index(name)]))

    def table(self, names: Sequence[str]) -> np.ndarray:
        chosen = {name: self._cells[self.names.index(name)] for name in names}
        written = [
            cell for cells in chosen.values() if isinstance(cells, list) for cell in cells if "," in cell
        ]
        return np.stack([self._numbers(name, cells, written) for name, cells in chosen.items()], 1)

    def _numbers(self, name: str, cells: Sequence[str] | np.ndarray, with_commas: list[str]) -> np.ndarray:
        if isinstance(cells, np.ndarray):
            return cells
        # 1,5 has a decimal comma. If every comma is as in 1,500, it may just as well part thousands.
        is_decimal = any(not _THOUSANDS.fullmatch(cell) for cell in with_commas)
        values = np.empty(len(cells))
        for row, cell in enumerate(own.removesuffix("\N{DEGREE SIGN}") for own in cells):
            try:
                if is_decimal and "." in cell:
                    raise ValueError
                values[row] = float(_TRUTH.get(cell.lower(), cell.replace(",", ".") if is_decimal else cell))
            except ValueError:
                cause = "is empty" if not cell else f"holds {cell!r}"
                raise InputError(
                    f"{self._path}, line {self.lines[row]}: the column {name!r} {cause}. Write a plain "
                    "number, with one kind of decimal mark and no thousands separator, or leave it out."
                ) from None
        return values


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.match(cell.lstrip("$€£(\N{MINUS SIGN}"))) and not re.match(
        r"\d+[-/. ]\w+[-/. ,]+\d\d|\d+:\d\d", cell
    )


def _is_numeric(cells: Sequence[str] | np.ndarray) -> bool:
    if isinstance(cells, np.ndarray):
        return True
    filled = [cell for cell in cells[:_ROWS_TO_JUDGE] if cell]
    return 2 * sum(_is_number(cell) or cell.lower() in _TRUTH for cell in filled) > len(filled)


def _parquet(path: Path) -> tuple[list[str], list, Sequence[int]]:
    require_extra("Reading Parquet", "parquet", "pyarrow")
    from pyarrow import parquet, types

    table = parquet.read_table(path)
    kinds = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    cells = [
        column.cast("float64", safe=False).to_numpy()
        if any(is_kind(column.type) for is_kind in kinds)
        else [str(value) for value in column.to_pylist()]
        for column in table.columns
    ]
    names = ["" if name.startswith("__index_level") else name for name in table.column_names]
    return names, cells, range(1, table.num_rows + 1)


def _csv(path: Path) -> tuple[list[str], list, Sequence[int]]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None

    def fit(separator: str) -> int:
        """How many rows it splits alike. The comma is tried last, as it may be a decimal mark."""
        widths = Counter(map(len, csv.reader(lines[:_ROWS_TO_JUDGE], delimiter=separator)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    reader = csv.reader(lines, delimiter=max(";\t|,", key=fit), skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    rows = [(line, row) for line, row in rows if not row[0].startswith("#")]
    filled = [len(list(filter(None, row))) for _, row in rows[:_ROWS_TO_JUDGE]]
    usual = max(set(filled), key=filled.count, default=0)
    # A title is narrower than the table. The header is the row with the most names before the numbers.
    wide = [index for index, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2))]
    first = next((index for index in wide if 2 * sum(map(_is_number, rows[index][1])) >= filled[index]), None)
    if first is None:
        first = next((index for index in wide if any(map(_is_number, rows[index][1]))), len(rows))
    above = [index for index in wide if index < first]
    if not above and first < len(rows):
        raise InputError(
            f"{path} has no header. Put a row with the columns' names above line {rows[first][0]}."
        )
    top = max(above, key=lambda index: (len(set(rows[index][1]) - {""}), index), default=0)
    names, body = (rows[top][1], rows[top + 1 :]) if first < len(rows) else ([], [])
    for line, row in body:
        if _SUMMARY.fullmatch(row[0]):
            raise InputError(f"{path}, line {line}: {row[0]!r} sums up other rows. Remove it.")
        if any(row[len(names) :]):
            raise InputError(
                f"{path}, line {line}: there are {len(row)} cells under a header of {len(names)}."
            )
    cells = [[row[i] if i < len(row) else "" for _, row in body] for i in range(len(names))]
    return names, cells, [line for line, _ in body]
