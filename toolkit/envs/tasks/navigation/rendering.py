"""First-person views of a floor plan, whose solid cells are given colours."""

import colorsys

import numpy as np

from toolkit.envs.tasks.navigation.grid import HEADINGS

HEIGHT, WIDTH = 48, 64
_FARTHEST = 128  # cells


def render(solid: np.ndarray, cell: float, generator: np.random.Generator) -> np.ndarray:
    """The view from each state. `solid` has a wall all round, and its cells are `cell` metres wide."""
    shades = generator.random((solid.size, 3))
    colours = np.array([colorsys.hsv_to_rgb(h, 0.3 + 0.6 * s, 0.5 + 0.5 * v) for h, s, v in shades])
    colours = colours.reshape(*solid.shape, 3)
    depths = np.arange(0.02, min(max(solid.shape), _FARTHEST), 0.02)
    fans = [_fan(turn, depths) for turn in range(4)]
    return np.array(
        [_view(solid, colours, place, *fan, cell) for place in np.argwhere(~solid) for fan in fans]
    )


def _fan(turn: int, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A ray for each column of a 90-degree view, and those `depths` at which it may enter a new cell."""
    rays = HEADINGS[turn] + np.linspace(-0.98, 0.98, WIDTH)[:, None] * HEADINGS[(turn + 1) % 4]
    enters = np.diff(np.floor(0.5 + depths[:, None, None] * rays), axis=0, prepend=0).any(-1)
    may_enter = enters | np.roll(enters, 1, 0) | np.roll(enters, -1, 0)  # rounding differs with the place
    order = np.sort(np.where(may_enter, np.arange(len(depths))[:, None], len(depths) - 1), axis=0)
    return rays, depths[order[: may_enter.sum(0).max() + 1]]


def _view(
    solid: np.ndarray,
    colours: np.ndarray,
    place: np.ndarray,
    rays: np.ndarray,
    depths: np.ndarray,
    cell: float,
) -> np.ndarray:
    points = np.clip(place + 0.5 + depths[..., None] * rays, 0, np.array(solid.shape) - 1).astype(int)
    stops = solid[points[..., 0], points[..., 1]]
    stops[-1] = True
    first_hit = stops.argmax(0), np.arange(WIDTH)
    hit, half_metres = points[first_hit], depths[first_hit] * (2 * cell)
    wall = colours[hit[:, 0], hit[:, 1]] / (1 + 0.12 * half_metres[:, None])
    heights = np.linspace(1, -1, HEIGHT)[:, None]
    background = np.where(heights > 0, 0.75, 0.3)[..., None]
    is_wall = np.abs(heights) < 0.6 / half_metres
    return (255 * np.where(is_wall[..., None], wall, background)).astype(np.uint8)
