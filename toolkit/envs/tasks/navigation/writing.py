"""Writing scenes in the layout that `scenes.py` reads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from toolkit.config.fields import Setting
from toolkit.envs.tasks.navigation.features import ViewFeatures
from toolkit.envs.tasks.navigation.grid import Grid, distances, moves
from toolkit.envs.tasks.navigation.scenes import HELD_OUT, open_hdf5
from toolkit.errors import InputError
from toolkit.files import draft_of, naming_failures, user_path

_LARGEST_VIEW = (400, 300)
_AT_ONCE = 16


def write_scenes(
    out: str | Path, scenes: Mapping[str, Callable[[], dict[str, np.ndarray]]], hold_out: int = 0
) -> list[Path]:
    """`out/NAME.h5` for each function that makes datasets. If one fails, none is written."""
    out = user_path(out)
    if Setting("hold_out", int, None, least=0).check(hold_out) >= len(scenes):
        raise InputError(
            f"--hold-out {hold_out} leaves none of the {len(scenes)} scenes to train on. Lower it."
        )
    # Evenly through the names, because rooms of one kind often have like ones.
    held = {sorted(scenes)[len(scenes) * (2 * i + 1) // (2 * hold_out)] for i in range(hold_out)}
    paths = [(out / HELD_OUT if name in held else out) / f"{name}.h5" for name in scenes]
    if taken := [
        own for path in paths for own in (out / path.name, out / HELD_OUT / path.name) if own.exists()
    ]:
        raise InputError(f"{taken[0]} exists already. Choose another --out.")
    try:
        (out / HELD_OUT if held else out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {out}: {error.strerror}. Choose another --out.") from None
    with naming_failures(out), ExitStack() as drafts:
        for path, make in zip(paths, scenes.values(), strict=True):
            with open_hdf5(drafts.enter_context(draft_of(path)), "w") as file:
                for name, array in make().items():
                    chunks = (1, *array.shape[1:]) if name == "observation" else None  # read one at a time
                    file.create_dataset(name, data=array, chunks=chunks, compression=chunks and "gzip")
    return paths


def layout_of(grid: Grid) -> dict[str, np.ndarray]:
    graph = moves(grid.cells)
    return {
        "location": np.repeat(grid.locations(), 4, axis=0),
        "rotation": np.tile([0, 90, 180, 270], len(grid.cells)),
        "graph": graph,
        "shortest_path_distance": distances(graph, np.arange(len(graph))),
    }


def looks_of(name: str, pictures: Iterable[np.ndarray], count: int, features: ViewFeatures) -> dict:
    """Features are of each picture as it is. For video, all are kept at the size of the first, or less."""
    kept, rows, waiting = np.empty((0, 0, 0, 3), np.uint8), [], list[np.ndarray]()
    for index, picture in enumerate(tqdm(pictures, name, count, leave=False, unit=" views", disable=None)):
        image = Image.fromarray(picture)
        if not index:
            image.thumbnail(_LARGEST_VIEW)
            kept = np.empty((count, image.height, image.width, 3), np.uint8)
        kept[index] = np.asarray(image.resize((kept.shape[2], kept.shape[1])))
        waiting.append(picture)
        if len(waiting) == _AT_ONCE or index == count - 1:
            rows.append(features(waiting))
            waiting.clear()
    return {"observation": kept, "resnet_feature": np.concatenate(rows)[:, None]}


def by_name(sources: Sequence[Path], names: Sequence[str]) -> dict[str, Path]:
    """Two names that differ only in case would be one file on some systems."""
    seen: dict[str, Path] = {}
    for name, source in zip(names, sources, strict=True):
        if (other := seen.setdefault(name.casefold(), source)) != source:
            raise InputError(f"{other} and {source} would both be the scene {name}. Rename one.")
    return dict(zip(names, sources, strict=True))
