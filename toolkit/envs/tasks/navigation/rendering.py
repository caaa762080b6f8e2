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
    return np.array(
        [_view(solid, colours, place, turn, cell) for place in np.argwhere(~solid) for turn in range(4)]
    )


def _view(solid: np.ndarray, colours: np.ndarray, place: np.ndarray, turn: int, cell: float) -> np.ndarray:
    """Casts one ray for each column of a 90-degree view."""
    rays = HEADINGS[turn] + np.linspace(-0.98, 0.98, WIDTH)[:, None] * HEADINGS[(turn + 1) % 4]
    depths = np.arange(0.02, min(max(solid.shape), _FARTHEST), 0.02)
    points = np.clip(place + 0.5 + depths[:, None, None] * rays, 0, np.array(solid.shape) - 1).astype(int)
    stops = solid[points[..., 0], points[..., 1]]
    stops[-1] = True
    first_hit = stops.argmax(0)
    hit, half_metres = points[first_hit, np.arange(WIDTH)], depths[first_hit] * (2 * cell)
    wall = colours[hit[:, 0], hit[:, 1]] / (1 + 0.12 * half_metres[:, None])
    heights = np.linspace(1, -1, HEIGHT)[:, None]
    background = np.where(heights > 0, 0.75, 0.3)[..., None]
    is_wall = np.abs(heights) < 0.6 / half_metres
    return (255 * np.where(is_wall[..., None], wall, background)).astype(np.uint8)
