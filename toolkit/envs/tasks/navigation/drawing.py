"""Pictures of navigation episodes."""

import math
from collections.abc import Sequence
from typing import IO, Any

import gymnasium
import numpy as np

from toolkit.envs.tasks.navigation.scenes import Scene

_MOST_PATHS = 6


class Drawn(gymnasium.Env):
    """An env that shows the episode which has led along `_trail`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    _scene: Scene
    _target: int
    _trail: list[int]

    def render(self) -> Any:
        return self._scene.view(self._trail[-1])

    def draw_frame(self) -> np.ndarray:
        """For `toolkit video`: the agent's view, the target's, and the map."""
        return _draw_progress(self._scene, self._target, self._trail)


def draw_paths(panels: Sequence[tuple[Scene, int, list[list[int]]]], file: IO[bytes]) -> None:
    """One panel for each (scene, target, paths), where a path is a list of states."""
    from matplotlib.figure import Figure

    columns = min(len(panels), 3 if len(panels) < 10 else 5)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(7, 3 * columns), 3 * rows + 0.4), layout="constrained")
    figure.suptitle("Evaluation paths from dot to star. A dashed path did not arrive.")
    for position, (scene, target, paths) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, position)
        _draw_floor(axes, scene, target)
        axes.set_title(f"{scene.path.stem}:{target}", parse_math=False, fontsize=10)
        shown = paths[:_MOST_PATHS]
        for number, path in enumerate(shown):
            shift = 0.1 * scene.cell * (number - (len(shown) - 1) / 2)  # so that shared stretches show
            points = scene.location[path] + shift
            axes.plot(
                *points.T, "o-" if path[-1] == target else "o--", markevery=[0], linewidth=1.4, markersize=5
            )
    figure.savefig(file, format="png", dpi=100)


def _draw_progress(scene: Scene, target: int, path: list[int]) -> np.ndarray:
    """One video frame, as RGB."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), dpi=100)
    view, goal, plan = figure.subplots(1, 3)
    figure.subplots_adjust(0.01, 0.03, 0.99, 0.9, 0.04)
    for axes, title, state in ((view, f"View at step {len(path) - 1}", path[-1]), (goal, "Target", target)):
        axes.imshow(scene.view(state))
        axes.set(title=title, xticks=[], yticks=[])
    _draw_floor(plan, scene, target)
    plan.set_title(f"{scene.path.stem}:{target}", parse_math=False)
    plan.plot(*scene.location[path].T, "o-", markevery=[0], markersize=5)
    for state, colour in ((target, "goldenrod"), (path[-1], "crimson")):
        turn = math.radians(scene.rotation[state])  # clockwise from +y
        ahead = scene.location[state] + max(
            0.7 * scene.cell, 0.08 * np.ptp(scene.location, axis=0).max()
        ) * np.array([math.sin(turn), math.cos(turn)])
        arrow = {"arrowstyle": "-|>", "color": colour, "linewidth": 2, "shrinkA": 0}
        plan.annotate("", ahead, scene.location[state], arrowprops=arrow, annotation_clip=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _draw_floor(axes: Any, scene: Scene, target: int) -> None:
    from matplotlib.collections import PolyCollection

    axes.set(aspect="equal", facecolor="0.35", xticks=[], yticks=[])
    corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) * scene.cell / 2
    squares = np.unique(scene.location, axis=0)[:, None] + corners
    axes.add_collection(PolyCollection(list(squares), facecolor="white", edgecolor="0.9", linewidth=0.5))
    axes.plot(*scene.location[target], "*", color="gold", markeredgecolor="black", markersize=16, zorder=2.5)
