"""Places on a square grid, and the moves between them. State 4 * i + turn is cell i with that heading."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from toolkit.errors import InputError

HEADINGS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])  # rotations 0, 90, 180 and 270, clockwise
MOST_PLACES, _MOST_CELLS_A_SIDE = 2_000, 1_000
_MOST_OFF = 0.2  # of a cell


class Grid(NamedTuple):
    cells: np.ndarray  # (points, 2), counted from 0
    cell: float  # metres
    origin: np.ndarray

    def locations(self) -> np.ndarray:
        return self.origin + self.cells * self.cell


def snap(points: np.ndarray, cell: float, name_of: Callable[[int], str]) -> Grid:
    """The grid of that spacing which fits `points` best. `name_of` says where one of them was written."""
    origin = np.angle(np.exp(2j * np.pi * points / cell).sum(0)) * cell / (2 * np.pi)  # a circular mean
    origin += np.median((points - origin + cell / 2) % cell - cell / 2, 0)  # which a stray point pulls at
    exact = (points - origin) / cell
    if (off := np.abs(exact - exact.round()).max(1)).max() > _MOST_OFF:
        row = int(off.argmax())
        raise InputError(
            f"{name_of(row)}: x={points[row, 0]:g}, z={points[row, 1]:g} is {off[row] * cell:.2g} off the "
            f"grid, whose cells are {cell:.3g} wide. Correct it, or give the grid's spacing with --cell."
        )
    if np.ptp(exact, axis=0).max() >= _MOST_CELLS_A_SIDE:
        row = int(np.abs(exact - np.median(exact, 0)).max(1).argmax())
        raise InputError(
            f"{name_of(row)}: a scene spans at most {_MOST_CELLS_A_SIDE:,} cells. Move it closer."
        )
    lowest = exact.round().min(0)
    return Grid((exact.round() - lowest).astype(int), cell, origin + lowest * cell)


def spacing(*groups: np.ndarray) -> float:
    """The usual distance from a point to the nearest in its group."""
    nearest = []
    for points in groups:
        gaps = np.abs(points[:, None] - points).max(-1)
        nearest += np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf).tolist()
    if (usual := float(np.median(nearest))) == np.inf:
        return 1.0  # there is one place
    if 2 * np.isclose(nearest, usual, rtol=1e-4).sum() > len(nearest):
        return float(f"{usual:.6g}")
    # Measured poses give it only roughly, and an error adds up from cell to cell.
    points, near = np.concatenate(groups), usual * np.linspace(0.9, 1.3, 1_001)
    return float(max(near, key=lambda cell: np.abs(np.exp(2j * np.pi * points / cell).sum(0)).sum()))


def moves(cells: np.ndarray) -> np.ndarray:
    """The state after forward, right, left and back, from each state. -1 is a collision."""
    first_state = {tuple(cell): 4 * index for index, cell in enumerate(cells)}

    def state(cell: np.ndarray, turn: int) -> int:
        return first_state[tuple(cell)] + turn % 4 if tuple(cell) in first_state else -1

    return np.array(
        [
            [
                state(cell + ahead, turn),
                state(cell, turn + 1),
                state(cell, turn - 1),
                state(cell - ahead, turn),
            ]
            for cell in cells
            for turn, ahead in enumerate(HEADINGS)
        ]
    )


def distances(graph: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Steps from each of `starts` to every state, or -1. All the searches advance together."""
    found = np.full((len(starts), len(graph)), -1, np.int32)
    searches, states, steps = np.arange(len(starts)), starts, 0
    found[searches, states] = 0
    while len(searches):
        steps, reached = steps + 1, []
        for after in graph[states].T:  # no action leads from two states to one, so none is reached twice
            is_new = (after >= 0) & (found[searches, after] < 0)
            found[searches[is_new], after[is_new]] = steps
            reached.append((searches[is_new], after[is_new]))
        searches, states = np.concatenate(reached, 1)
    return found
