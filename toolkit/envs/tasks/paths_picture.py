"""The top-down picture of navigation episodes."""

import math
from collections.abc import Sequence
from typing import IO

import numpy as np

from toolkit.envs.tasks.scenes import Scene

_CELL, _MOST_PATHS = 0.5, 6


def draw_paths(panels: Sequence[tuple[Scene, int, list[list[int]]]], file: IO[bytes]) -> None:
    """One panel for each (scene, target, paths), where a path is a list of states."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    columns = min(len(panels), 3 if len(panels) < 10 else 5)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(7, 3 * columns), 3 * rows + 0.4), layout="constrained")
    figure.suptitle("Evaluation paths from dot to star. A dashed path did not arrive.")
    for position, (scene, target, paths) in enumerate(panels, 1):
        axes = figure.add_subplot(
            rows, columns, position, aspect="equal", facecolor="0.35", xticks=[], yticks=[]
        )
        axes.set_title(f"{scene.path.stem}:{target}", parse_math=False, fontsize=10)
        for x, y in np.unique(scene.location, axis=0) - _CELL / 2:
            axes.add_patch(Rectangle((x, y), _CELL, _CELL, facecolor="white", edgecolor="0.9"))
        for shift, path in zip(np.linspace(-0.12, 0.12, _MOST_PATHS), paths, strict=False):
            points = scene.location[path] + shift  # apart, so that shared stretches show
            axes.plot(
                *points.T, "o-" if path[-1] == target else "o--", markevery=[0], linewidth=1.4, markersize=5
            )
        axes.plot(*scene.location[target], "*", color="gold", markeredgecolor="black", markersize=16)
    figure.savefig(file, format="png", dpi=100)
