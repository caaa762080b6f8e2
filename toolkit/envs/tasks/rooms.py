"""Generating navigation scenes: rooms with obstacles, their first-person views, and features of those."""

import colorsys
import os
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np

from toolkit.config.cache import cache_folder
from toolkit.config.fields import Setting
from toolkit.config.files import user_path
from toolkit.envs.tasks.scenes import open_hdf5
from toolkit.errors import InputError

_HEADINGS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])  # rotations 0, 90, 180 and 270, clockwise
_HEIGHT, _WIDTH, _POOL, _SAMPLES = 48, 64, 4, 10
_METRES_A_CELL, _OBSTACLE_SHARE = 0.5, 0.15


def generate_scenes(
    out: str | Path, count: int = 2, size: int = 6, features: int = 128, seed: int = 0
) -> list[Path]:
    """Write `count` rooms of `size` x `size` cells as `out/room_01.h5` and so on."""
    for name, value, most in (("count", count, 1_000), ("size", size, 100), ("features", features, 65_536)):
        Setting(name, int, None, most=most).check(value)
    out = user_path(out)
    paths = [Path(out) / f"room_{number:02d}.h5" for number in range(1, count + 1)]
    if taken := [path for path in paths if path.exists()]:
        raise InputError(f"{taken[0]} exists already. Choose another --out.")
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {out}: {error.strerror}. Choose another --out.") from None
    for index, path in enumerate(paths):
        datasets = _room(size, features, np.random.default_rng([seed, index]))
        with open_hdf5(path, "w-") as file:
            for name, array in datasets.items():
                file.create_dataset(name, data=array, compression="gzip" if name == "observation" else None)
    return paths


def default_scenes() -> Path:
    """The rooms that are used when none are named. They are made once, in the user's cache."""
    folder = cache_folder() / "rooms-1"  # stored runs depend on these rooms: other rooms need another name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            generate_scenes(Path(scratch) / "rooms")
            with suppress(OSError):  # another process got there first
                os.rename(Path(scratch) / "rooms", folder)
    return folder


def view_features(views: np.ndarray, width: int) -> np.ndarray:
    """A fixed random layer over the pooled pixels. It stands in for a ResNet, and sees only the view."""
    blocks = views.reshape(*views.shape[:-3], _HEIGHT // _POOL, _POOL, _WIDTH // _POOL, _POOL, 3)
    pixels = blocks.mean((-4, -2)).reshape(*views.shape[:-3], -1) / 255
    pixels -= pixels.mean(-1, keepdims=True)
    projection = np.random.default_rng(0).standard_normal((pixels.shape[-1], width))
    return np.maximum(pixels @ projection * (6 / np.sqrt(pixels.shape[-1])), 0).astype(np.float32)


def _room(size: int, features: int, generator: np.random.Generator) -> dict[str, np.ndarray]:
    solid = _floor_plan(size, generator)
    colours = np.array(
        [
            colorsys.hsv_to_rgb(h, 0.3 + 0.6 * s, 0.5 + 0.5 * v)
            for h, s, v in generator.random((solid.size, 3))
        ]
    )
    cells = np.argwhere(~solid)
    views = np.array(
        [_view(solid, colours.reshape(*solid.shape, 3), cell, turn) for cell in cells for turn in range(4)]
    )
    noisy = (np.clip(views + generator.normal(0, 8, views.shape), 0, 255) for _ in range(_SAMPLES - 1))
    graph = _graph(cells)
    return {
        "observation": views,
        "resnet_feature": np.stack([view_features(sample, features) for sample in (views, *noisy)], 1),
        "location": np.repeat(cells * _METRES_A_CELL, 4, axis=0),
        "rotation": np.tile([0, 90, 180, 270], len(cells)),
        "graph": graph,
        "shortest_path_distance": np.array([_distances(graph, start) for start in range(len(graph))]),
    }


def _floor_plan(size: int, generator: np.random.Generator) -> np.ndarray:
    """True for walls and obstacles. An obstacle that would cut the floor in two is left out."""
    solid = np.pad(np.zeros((size, size), bool), 1, constant_values=True)
    for x, y in generator.permutation(np.argwhere(~solid))[: round(_OBSTACLE_SHARE * size * size)]:
        solid[x, y] = True
        solid[x, y] = _distances(_graph(np.argwhere(~solid)), 0).min() >= 0
    return solid


def _graph(cells: np.ndarray) -> np.ndarray:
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
            for turn, ahead in enumerate(_HEADINGS)
        ]
    )


def _distances(graph: np.ndarray, start: int) -> np.ndarray:
    distances, frontier = np.full(len(graph), -1), deque([start])
    distances[start] = 0
    while frontier:
        state = frontier.popleft()
        for neighbour in graph[state]:
            if neighbour >= 0 and distances[neighbour] < 0:
                distances[neighbour] = distances[state] + 1
                frontier.append(neighbour)
    return distances


def _view(solid: np.ndarray, colours: np.ndarray, cell: np.ndarray, turn: int) -> np.ndarray:
    """Casts one ray for each column of a 90-degree view."""
    rays = _HEADINGS[turn] + np.linspace(-0.98, 0.98, _WIDTH)[:, None] * _HEADINGS[(turn + 1) % 4]
    depths = np.arange(0.02, len(solid), 0.02)
    points = np.clip(cell + 0.5 + depths[:, None, None] * rays, 0, len(solid) - 1).astype(int)
    first_hit = solid[points[..., 0], points[..., 1]].argmax(0)
    hit, depth = points[first_hit, np.arange(_WIDTH)], depths[first_hit]
    wall = colours[hit[:, 0], hit[:, 1]] / (1 + 0.12 * depth[:, None])
    heights = np.linspace(1, -1, _HEIGHT)[:, None]
    background = np.where(heights > 0, 0.75, 0.3)[..., None]
    return (255 * np.where((np.abs(heights) < 0.6 / depth)[..., None], wall, background)).astype(np.uint8)
