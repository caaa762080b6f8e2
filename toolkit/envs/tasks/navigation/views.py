"""Scenes from a user's own pictures and the poses that they were taken from."""

import functools
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from toolkit.envs.tasks.columns import Columns
from toolkit.envs.tasks.navigation.features import ViewFeatures
from toolkit.envs.tasks.navigation.grid import MOST_PLACES, Grid, snap, spacing
from toolkit.envs.tasks.navigation.plans import CELL, MOST_TABLE_BYTES
from toolkit.envs.tasks.navigation.writing import by_name, layout_of, looks_of, write_scenes
from toolkit.errors import InputError, suggest
from toolkit.files import user_path

_POSES = "[pP][oO][sS][eE][sS].[cC][sS][vV]"
_MOST_DEGREES_OFF = 15
Picture = tuple[Path, str]  # its file, and the row that names it


def scenes_from_views(
    views: str | Path,
    out: str | Path,
    *,
    features: int | str = 128,
    cell: float | None = None,
    hold_out: int = 0,
) -> list[Path]:
    """Write a scene, named after the folder `views`, or one for each folder in it.

    A folder has pictures and a `poses.csv` with the columns file, x, z and heading.
    """
    folder, cell, kind = user_path(views), CELL.check(cell), ViewFeatures(features)
    tables = (
        [folder] if folder.is_file() else sorted(folder.glob(_POSES)) or sorted(folder.glob(f"*/{_POSES}"))
    )
    if not tables:
        raise InputError(f"There is no poses.csv in {folder}. It has the columns file, x, z and heading.")
    named = by_name(tables, [table.resolve().parent.name for table in tables])
    read = {name: _read(table, cell) for name, table in named.items()}
    return write_scenes(
        out, {name: functools.partial(_scene, name, *read[name], kind) for name in read}, hold_out
    )


def as_shown(image: Image.Image) -> np.ndarray:
    """As RGB, and upright as a viewer shows it."""
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):  # converting would clip it to white
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return np.asarray(upright.convert("RGB"))


def open_picture(file: str | Path) -> np.ndarray:
    try:
        with Image.open(file) as image:
            return as_shown(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as a picture ({error}).") from None


def _read(path: Path, cell: float | None) -> tuple[Grid, list[Picture]]:
    """The places, and the picture of each state."""
    if path.stat().st_size > MOST_TABLE_BYTES or len((table := Columns(path)).lines) > 4 * MOST_PLACES:
        raise InputError(f"{path} is too long: a scene has at most {MOST_PLACES:,} places of 4 views.")

    def name_of(row: int) -> str:
        return f"{path}, line {table.lines[row]}"

    poses = table.table([table.find(name) for name in ("x", "z", "heading")])
    if not (is_finite := np.isfinite(poses).all(1)).all():
        raise InputError(f"{name_of(is_finite.argmin())}: the pose is NaN or infinite. Correct it.")
    points, turns = poses[:, :2], _turns(poses[:, 2], name_of)
    names, listed = table.text(table.find("file")), functools.cache(_by_folded_name)
    files = [_file(path.parent, name, name_of(row), listed) for row, name in enumerate(names)]
    grid = snap(points, cell or spacing(*(points[turns == turn] for turn in range(4))), name_of)
    cells, places = np.unique(grid.cells, axis=0, return_inverse=True)
    row_of: dict[int | Path, int] = {}
    for row, state in enumerate((4 * places.ravel() + turns).tolist()):
        for key, what in ((state, "place and heading"), (files[row], "picture")):
            if (first := row_of.setdefault(key, row)) != row:
                raise InputError(
                    f"{name_of(row)} has the same {what} as line {table.lines[first]}. Keep one."
                )
    for state in (state for state in range(4 * len(cells)) if state not in row_of):
        row = int((places.ravel() == state // 4).argmax())
        raise InputError(
            f"{name_of(row)}: the place x={points[row, 0]:g}, z={points[row, 1]:g} has no view with heading "
            f"{state % 4 * 90}. Add that picture, or leave out the place."
        )
    rows = [row_of[state] for state in range(4 * len(cells))]
    return grid._replace(cells=cells), [(files[row], name_of(row)) for row in rows]


def _turns(degrees: np.ndarray, name_of: Callable[[int], str]) -> np.ndarray:
    if 0 < np.abs(degrees).max() < 7:
        raise InputError(
            f"{name_of(int(np.abs(degrees).argmax()))}: the headings look like radians or quarter turns. "
            "Write degrees: 0, 90, 180 and 270."
        )
    turns = (degrees / 90).round()
    for row in np.flatnonzero(np.abs(degrees - 90 * turns) > _MOST_DEGREES_OFF).tolist():
        raise InputError(
            f"{name_of(row)}: the heading {degrees[row]:g} is not within {_MOST_DEGREES_OFF} degrees of "
            "0, 90, 180 or 270. Correct it, or leave it out."
        )
    return turns.astype(int) % 4


def _by_folded_name(folder: Path) -> dict[str, Path]:
    return {own.name.casefold(): own for own in folder.glob("*")}


def _file(folder: Path, name: str, row: str, listed: Callable[[Path], dict[str, Path]]) -> Path:
    """A table written on Windows has backslashes, and may differ from the files in letter case."""
    if (folder / name).is_file():
        return folder / name
    file = folder
    for part in PurePosixPath(name.replace("\\", "/")).parts or [""]:
        known = listed(file)
        if part.casefold() not in known:
            hint = suggest(part, (own.name for own in known.values()))
            raise InputError(
                f"{row}: there is no picture {name!r} in {folder}.{hint} Add it, or correct the name."
            )
        file = known[part.casefold()]
    return file


def _scene(name: str, grid: Grid, pictures: list[Picture], features: ViewFeatures) -> dict[str, np.ndarray]:
    def opened(file: Path, row: str) -> np.ndarray:
        try:
            return open_picture(file)
        except InputError as error:
            raise InputError(f"{row}: {error} Replace it.") from None

    return looks_of(name, (opened(*own) for own in pictures), len(pictures), features) | layout_of(grid)
