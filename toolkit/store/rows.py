"""`metrics.jsonl`."""

import json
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
