"""Reading navigation scenes from HDF5 dumps. docs/scenes.md gives the layout."""

import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.errors import InputError, missing_extra
from toolkit.files import cache_folder, draft_of

HISTORY = 4
HELD_OUT = "held-out"  # the folder, among the scenes, of those that only evaluation plays
GOAL_REWARD, COLLISION_REWARD, STEP_REWARD = 10.0, -0.1, -0.01
# Each dataset's shape. N is the number of states, and None is any size.
_SHAPES: dict[str, tuple[int | str | None, ...]] = {
    "graph": ("N", 4),
    "location": ("N", 2),
    "rotation": ("N",),
    "shortest_path_distance": ("N", "N"),
    "resnet_feature": ("N", None, None),
    "observation": ("N", None, None, 3),
}


@dataclass(frozen=True, eq=False)
class Scene:
    path: Path
    graph: np.ndarray
    location: np.ndarray
    rotation: np.ndarray
    distance: np.ndarray
    features: np.ndarray

    def starts(self, target: int) -> np.ndarray:
        """The states from which an episode to `target` may begin."""
        if not 0 <= target < len(self.graph):
            raise InputError(f"{self.path}: target {target} is out of range, 0 to {len(self.graph) - 1}.")
        starts = np.flatnonzero(self.distance[:, target] > 0)
        if not len(starts):
            raise InputError(f"{self.path}: target {target} is unreachable from every other state.")
        return starts

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """The states that a step from another one leads to."""
        leads_on = (self.graph >= 0) & (self.graph != np.arange(len(self.graph))[:, None])
        before, after = np.nonzero(leads_on)[0], self.graph[leads_on]
        if not len(targets := np.unique(after[self.distance[before, after] > 0])):
            raise InputError(f"{self.path}: every state is unreachable.")
        return targets

    @property
    def cell(self) -> float:
        """The spacing of its places."""
        gaps = np.diff(np.sort(self.location, 0), axis=0)
        return float(min(gaps[gaps > 1e-3], default=0.5))

    def view(self, state: int) -> np.ndarray:
        with open_hdf5(self.path) as file:
            return np.asarray(file["observation"][state], np.uint8)


def open_hdf5(path: Path, mode: str = "r") -> Any:
    try:
        import h5py
    except ImportError:
        raise missing_extra("Navigation", "navigation") from None
    try:
        return h5py.File(path, mode)
    except OSError as error:
        raise InputError(f"{path} cannot be opened as an HDF5 file ({error}).") from None


def load_scene(path: Path) -> Scene:
    return _load_scene(path.absolute(), path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=256)
def _load_scene(path: Path, modified: int) -> Scene:
    with open_hdf5(path) as file:
        _check_shapes(path, file)
        graph = np.asarray(file["graph"]).astype(np.int64)
        distance = _mapped(path, file["shortest_path_distance"])
        distance = np.asarray(file["shortest_path_distance"] if distance is None else distance, np.int32)
        if graph.min() < -1 or graph.max() >= len(graph):
            raise InputError(f"{path}: graph names states outside -1 to {len(graph) - 1}.")
        features = _first_features(path, file["resnet_feature"])
        location, rotation = (np.asarray(file[name], np.float64) for name in ("location", "rotation"))
        return Scene(path, graph, location, rotation, distance, features)


def _check_shapes(path: Path, file: Any) -> None:
    for name, wanted in _SHAPES.items():
        if not hasattr(file.get(name), "shape"):
            raise InputError(f"{path}: the dataset {name!r} is missing. It has: {', '.join(file)}.")
        sizes = [len(file["graph"]) if size == "N" and file["graph"].shape else size for size in wanted]
        shape = file[name].shape
        fits = len(shape) == len(sizes) and all(s in (None, got) for s, got in zip(sizes, shape, strict=True))
        if not fits or 0 in shape:
            described = ", ".join("any" if size is None else str(size) for size in sizes)
            raise InputError(
                f"{path}: {name} has shape {shape}, but to agree with graph it needs ({described})."
            )


def _mapped(path: Path, dataset: Any) -> np.ndarray | None:
    """So that all workers share one copy. A chunked or compressed dataset cannot be mapped."""
    offset = dataset.id.get_offset()
    return None if offset is None else np.memmap(path, dataset.dtype, "r", offset, dataset.shape)


def _first_features(path: Path, dataset: Any) -> np.ndarray:
    mapped = _mapped(path, dataset)
    return derived(path, "", lambda: dataset[:, 0]) if mapped is None else mapped[:, 0]


def derived(path: Path, kind: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    """An array that is made from a scene's file once, and then mapped from the cache."""
    key = f"{path}{path.stat().st_mtime_ns}{kind}"
    kept = cache_folder() / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:24]}.npy"
    if not kept.exists():
        with draft_of(kept) as draft:
            np.save(draft, make())
    return np.load(kept, mmap_mode="r")
