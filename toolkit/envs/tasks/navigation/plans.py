"""Scenes from floor plans, which list the points where an agent can stand."""

import functools
import zlib
from pathlib import Path

import numpy as np

from toolkit.config.fields import Setting
from toolkit.envs.tasks.columns import Columns
from toolkit.envs.tasks.navigation.features import ViewFeatures
from toolkit.envs.tasks.navigation.grid import MOST_PLACES, Grid, snap, spacing
from toolkit.envs.tasks.navigation.rendering import render
from toolkit.envs.tasks.navigation.writing import by_name, layout_of, looks_of, write_scenes
from toolkit.errors import InputError, notice
from toolkit.files import user_path

CELL = Setting("cell", float | None, None, "The grid's spacing. By default it is worked out.", above=0)
MOST_TABLE_BYTES = 2**22
_SUFFIXES = (".npy", ".csv", ".tsv")
_SHOWN_CELL = (0.1, 1.0)  # metres; a plan in other units is still drawn as a room


def scenes_from_plans(
    plans: str | Path,
    out: str | Path,
    *,
    features: int | str = 128,
    cell: float | None = None,
    seed: int = 0,
    hold_out: int = 0,
) -> list[Path]:
    """Write a scene for each plan in the folder `plans`, or for that one file, named after it.

    A plan is an `.npy` array of (x, z) rows, or a CSV with those columns. `seed` colours the walls.
    `hold_out` of the scenes go in `out/held-out`, for evaluation alone.
    """
    folder, cell, kind = user_path(plans), CELL.check(cell), ViewFeatures(features)
    found = sorted(folder.glob("[!.]*")) if folder.is_dir() else [folder] * folder.exists()
    if not (files := [file for file in found if file.suffix.lower() in _SUFFIXES]):
        raise InputError(f"There is no .npy or .csv plan at {folder}. Check --plans.")
    grids = {name: _read(file, cell) for name, file in by_name(files, [file.stem for file in files]).items()}
    return write_scenes(
        out, {name: functools.partial(_scene, name, grids[name], kind, seed) for name in grids}, hold_out
    )


def _read(file: Path, cell: float | None) -> Grid:
    if file.stat().st_size > MOST_TABLE_BYTES:
        raise InputError(f"{file} is too large: a plan has at most {MOST_PLACES:,} points.")
    if file.suffix.lower() == ".npy":
        points = _array(file)
        places = [f"{file}, row {row}" for row in range(len(points))]
    else:
        table = Columns(file)
        points = table.table([table.find("x"), table.find("z")])
        places = [f"{file}, line {line}" for line in table.lines]
    if not (is_finite := np.isfinite(points).all(1)).all():
        raise InputError(f"{places[is_finite.argmin()]}: the point is NaN or infinite. Leave it out.")
    if len(distinct := np.unique(points, axis=0)) > MOST_PLACES:
        raise InputError(
            f"{file} has {len(distinct):,} points, and the most is {MOST_PLACES:,}. Thin it out."
        )
    grid = snap(points, cell or spacing(distinct), places.__getitem__)
    return grid._replace(cells=np.unique(grid.cells, axis=0))


def _array(file: Path) -> np.ndarray:
    try:
        points = np.array(np.lib.format.open_memmap(file, "r"))
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{file} is not an array of numbers ({error}). Save one with numpy.save.") from None
    if points.ndim == 2 and points.shape[1] == 3 and len(np.unique(points[:, 1])) == 1:
        points = points[:, ::2]  # AI2-THOR lists (x, height, z)
    if points.dtype.kind not in "fiu" or points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise InputError(
            f"{file} holds {points.dtype} of shape {points.shape}. A plan has a row (x, z) of numbers for "
            "each point where one can stand."
        )
    return points.astype(float)


def _scene(name: str, grid: Grid, features: ViewFeatures, seed: int) -> dict[str, np.ndarray]:
    solid = np.ones(grid.cells.max(0) + 3, bool)
    solid[tuple(grid.cells.T + 1)] = False
    generator = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
    views, layout = render(solid, float(np.clip(grid.cell, *_SHOWN_CELL)), generator), layout_of(grid)
    if (pieces := len(np.unique((layout["shortest_path_distance"] >= 0).argmax(1)))) > 1:
        notice(f"{name} is in {pieces} pieces. An episode starts in the piece that has its target.")
    return looks_of(name, views, len(views), features) | layout
