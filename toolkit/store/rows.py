"""`metrics.jsonl`."""

import json
import math
from pathlib import Path

from toolkit.files import naming_failures, replacing

Row = dict[str, float]


def append_row(path: Path, row: Row) -> None:
    with naming_failures(path), open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def rewind_rows(path: Path, frames: int) -> None:
    """Drop the rows after `frames`, which the resumed run will write again, and any torn row."""
    rows = [row for row in read_rows(path) if row["frames"] <= frames]
    with replacing(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def read_rows(path: Path) -> list[Row]:
    return parse_rows(path.read_bytes()) if path.exists() else []


def read_numbers(path: Path) -> list[Row]:
    """The whole rows, with only their finite numbers, for a file that a user may have edited."""
    rows = ({name: value for name, value in row.items() if is_number(value)} for row in read_rows(path))
    return [row for row in rows if {"frames", "wall_s"} <= row.keys()]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def parse_rows(lines: bytes) -> list[Row]:
    rows = []
    for line in lines.splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue  # a crash tore it
        if isinstance(row, dict) and "frames" in row:
            rows.append(row)
    return rows
