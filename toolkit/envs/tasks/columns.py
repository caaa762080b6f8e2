"""A CSV or Parquet file as named columns of numbers."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from toolkit.envs.tasks.csv_cells import NUMBER, read_cells
from toolkit.errors import InputError, require_extra, suggest

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
CLOCKS = ("date", "datetime", "timestamp", "time")
_CELLS_TO_JUDGE = 1_000
_DATE = re.compile(r"\d+[-/. ]\w+[-/. ,]+\d\d|\d{4}[-/]\d\d?[-/]\d|\d+:\d\d|\d{4}(-\d\d|-?[QW]\d+)$|\d{4}年")
_MISSING = re.compile(r"(?i)|-+|\?|#.*|n/?a|nan|null|none")
# Each finds whole cells in a column's text. 1,500 and 1.500 may as well part thousands.
_DECIMAL_COMMA = re.compile(r"(?m)^(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+([eE][-+]?\d+)?°?$")
_DECIMAL_POINT = re.compile(r"(?m)^(?![-+]?[1-9]\d{0,2}\.\d{3}$)[-+]?\d*\.\d+([eE][-+]?\d+)?°?$")
_TRUTH = {"true": "1", "false": "0"}
_Column = str | np.ndarray  # text has a line for each cell


class Columns:
    """Names match in any letter case. `numeric` are those whose cells are mostly numbers, less any date."""

    def __init__(self, path: Path) -> None:
        self._path, self._separator = path, ","
        self._columns: Sequence[_Column]
        self.indices: Sequence[str] = ()  # as pandas names them in Parquet
        if path.suffix.lower() == ".parquet":
            self.names, self._columns, self.lines, self.indices = _parquet(path)
        else:
            self.names, self._columns, self.lines, self._separator = read_cells(path)
        if not len(self.lines):
            raise InputError(
                f"{path} has no rows of numbers with commas, semicolons, tabs or bars between them. "
                "Save it so, with a header above them."
            )
        if twice := [name for name, count in Counter(map(folded, self.names)).items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
        pairs = zip(self.names, self._columns, strict=True)
        kept = [
            (name, column)
            for name, column in pairs
            if folded(name) not in CLOCKS and name not in self.indices
        ]
        self.numeric = [name for name, column in kept if _is_numeric(column)]

    def find(self, name: str) -> str:
        known = {folded(own): own for own in self.names}
        if folded(name) not in known:
            hint = suggest(folded(name), known)
            raise InputError(f"{self._path} has no column {name!r}.{hint} It has: {', '.join(self.names)}.")
        return known[folded(name)]

    def text(self, name: str) -> list[str]:
        column = self._columns[self.names.index(name)]
        return column.split("\n") if isinstance(column, str) else list(map(str, column))

    def table(self, names: Sequence[str]) -> np.ndarray:
        table = np.empty((len(self.lines), len(names)))
        for index, name in enumerate(names):
            column = self._columns[self.names.index(name)]
            table[:, index] = self._numbers(name, column) if isinstance(column, str) else column
        return table

    @functools.cached_property
    def _decimal_mark(self) -> str:
        """The file's one mark, or none if every dot may part thousands, as where semicolons part cells."""
        pairs = zip(self.names, self._columns, strict=True)
        texts = [column for name, column in pairs if isinstance(column, str) and name in self.numeric]
        if any("," in text and _DECIMAL_COMMA.search(text) for text in texts):
            return ","
        return "." if self._separator != ";" or any(map(_DECIMAL_POINT.search, texts)) else ""

    def _numbers(self, name: str, text: str) -> np.ndarray:
        mark = self._decimal_mark
        # A wrong mark is replaced by what no number holds.
        spelled = text.translate({ord(own): "." if own == mark else "?" for own in ".,_"} | {ord("°"): None})
        cells = spelled.replace("\N{MINUS SIGN}", "-").lower().split("\n")
        with suppress(ValueError):
            return np.array(cells, float)
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = float(_TRUTH.get(cell, cell))
            except ValueError:
                fault = (
                    f"holds {self.text(name)[row]!r}. Under one row of names, write plain numbers, with one "
                    "kind of decimal mark and no thousands separator"
                    if cell
                    else "is empty. Fill it in"
                )
                raise InputError(
                    f"{self._path}, line {self.lines[row]}: the column {name!r} {fault}, or remove the "
                    "row or the column."
                ) from None
        return values


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def is_date(cell: str) -> bool:
    is_number = bool(NUMBER.fullmatch(cell)) and cell.count(".") < 2
    return not is_number and bool(_DATE.match(cell))


def _is_numeric(column: _Column) -> bool:
    """Amounts such as $5 count, so that they are refused and not left out."""
    if not isinstance(column, str):
        return True
    filled = [cell for cell in dict.fromkeys(column.split("\n")) if not _MISSING.fullmatch(cell)]
    judged = filled[:: 1 + len(filled) // _CELLS_TO_JUDGE]
    amounts = [
        cell for cell in judged if NUMBER.match(cell.lstrip("$€£(\N{MINUS SIGN}")) and not is_date(cell)
    ]
    return 2 * (len(amounts) + sum(cell.lower() in _TRUTH for cell in judged)) > len(judged)


def _parquet(path: Path) -> tuple[list[str], list[_Column], np.ndarray, list[str]]:
    """The last are the names of what pandas had as its index."""
    require_extra("Reading Parquet", "parquet", "pyarrow")
    from pyarrow import parquet, types

    table = parquet.ParquetFile(path).read()
    kinds = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    columns = [
        column.cast("float64", safe=False).to_numpy()
        if any(is_kind(column.type) for is_kind in kinds)
        else "\n".join(" ".join(str(value).split()) for value in column.to_pylist())
        for column in table.columns
    ]
    names = ["" if name.startswith("__index_level") else name for name in table.column_names]
    indices = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return names, columns, np.arange(1, table.num_rows + 1), indices
