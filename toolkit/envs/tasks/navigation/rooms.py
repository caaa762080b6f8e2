"""Generated scenes: square rooms with obstacles."""

import functools
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from toolkit.config.fields import Setting
from toolkit.envs.tasks.navigation.features import ViewFeatures, random_features
from toolkit.envs.tasks.navigation.grid import Grid, distances, moves
from toolkit.envs.tasks.navigation.rendering import render
from toolkit.envs.tasks.navigation.writing import layout_of, looks_of, write_scenes
from toolkit.files import cache_folder

_METRES_A_CELL, _OBSTACLE_SHARE = 0.5, 0.15
_NOISY_SAMPLES = 9  # the paper's dumps have ten samples of each state's features


def generate_scenes(
    out: str | Path,
    count: int = 2,
    size: int = 6,
    features: int | str = 128,
    seed: int = 0,
    hold_out: int = 0,
) -> list[Path]:
    """Write `count` rooms of `size` x `size` cells as `out/room_01.h5` and so on.

    `features` is `"resnet50"`, or the width of a fixed random layer over the pixels.
    """
    for name, value, most in (("count", count, 1_000), ("size", size, 100)):
        Setting(name, int, None, most=most).check(value)
    room = functools.partial(_room, size, ViewFeatures(features), seed)
    return write_scenes(
        out, {f"room_{i + 1:02d}": functools.partial(room, i) for i in range(count)}, hold_out
    )


def default_scenes() -> Path:
    """The rooms that are used when none are named. They are made once, in the user's cache."""
    folder = cache_folder() / "rooms-1"  # stored runs depend on these rooms: other rooms need another name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            generate_scenes(Path(scratch) / "rooms")
            with suppress(OSError):  # another process got there first
                os.rename(Path(scratch) / "rooms", folder)
    return folder


def _room(size: int, features: ViewFeatures, seed: int, index: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng([seed, index])
    solid = _floor_plan(size, generator)
    views = render(solid, _METRES_A_CELL, generator)
    looks = looks_of(f"room {index + 1}", views, len(views), features)
    if not features.is_resnet:
        noisy = (np.clip(views + generator.normal(0, 8, views.shape), 0, 255) for _ in range(_NOISY_SAMPLES))
        samples = [random_features(sample, features.width)[:, None] for sample in noisy]
        looks["resnet_feature"] = np.concatenate([looks["resnet_feature"], *samples], 1)
    return looks | layout_of(Grid(np.argwhere(~solid), _METRES_A_CELL, np.zeros(2)))


def _floor_plan(size: int, generator: np.random.Generator) -> np.ndarray:
    """True for walls and obstacles. An obstacle that would cut the floor in two is left out."""
    solid = np.pad(np.zeros((size, size), bool), 1, constant_values=True)
    for x, y in generator.permutation(np.argwhere(~solid))[: round(_OBSTACLE_SHARE * size * size)]:
        solid[x, y] = True
        solid[x, y] = distances(moves(np.argwhere(~solid)), np.zeros(1, int)).min() >= 0
    return solid
