"""Learning curves with bands, sized for the full width of a paper's page."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from toolkit.errors import printable
from toolkit.experiments.comparing.estimates import Point
from toolkit.run.fonts import one_notice_for_missing_letters

# Okabe and Ito's colours, which stay apart under colour blindness. Markers keep them apart in grey.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^DvPX*<>"
_NAMES = {
    "frames": "Frames",
    "wall_s": "Wall time (s)",
    "episode_return": "Training return",
    "eval_return": "Evaluation return",
}
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,
    "text.usetex": False,
}


class Line(NamedTuple):
    label: str
    env: str
    axis: str
    points: list[Point]


def draw_comparison(lines: Sequence[Line], metric: str) -> dict[str, bytes]:
    """One row for each env, as PNG, PDF and SVG."""
    envs = list(dict.fromkeys(line.env for line in lines))
    labels = {env: list(dict.fromkeys(line.label for line in lines if line.env == env)) for env in envs}
    legends = {env: _legend([label.removeprefix(f"{env}, ") for label in labels[env]]) for env in envs}
    heights = [2.7 + 0.18 * text_lines for _, _, text_lines in legends.values()]
    with matplotlib.rc_context(_STYLE), one_notice_for_missing_letters():
        figure = Figure(figsize=(7, sum(heights)), layout="constrained")
        rows = figure.subfigures(len(envs), squeeze=False, height_ratios=heights)[:, 0]
        for env, row in zip(envs, rows, strict=True):
            row.suptitle(printable(env), fontsize=10)
            panels = dict(zip(("frames", "wall_s"), row.subplots(1, 2, sharey=True), strict=True))
            for line in (line for line in lines if line.env == env):
                _draw_line(panels[line.axis], line.points, _style(labels[env].index(line.label)))
            for axis, axes in panels.items():
                axes.set_xlabel(_NAMES[axis])
                axes.set_xlim(left=0)
                axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
                axes.grid(alpha=0.25, linewidth=0.5)
            panels["frames"].xaxis.set_major_formatter(EngFormatter(sep="", useMathText=False))
            panels["frames"].set_ylabel(_NAMES.get(metric, printable(metric)))
            names, columns, _ = legends[env]
            handles = [Line2D([], [], **_style(index)) for index in range(len(names))]
            row.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
        pictures = {kind: io.BytesIO() for kind in ("png", "pdf", "svg")}
        for kind, picture in pictures.items():
            figure.savefig(picture, format=kind, dpi=220)
    return {kind: picture.getvalue() for kind, picture in pictures.items()}


def _legend(labels: list[str]) -> tuple[list[str], int, int]:
    """The wrapped labels, how many columns they take, and how many lines."""
    names = [textwrap.fill(printable(label), 90) for label in labels]
    columns = max(1, min(len(names), 100 // (max(map(len, labels)) + 10)))
    return names, columns, -(-sum(name.count("\n") + 1 for name in names) // columns)


def _style(index: int) -> dict[str, Any]:
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.3}


def _draw_line(axes: Any, points: list[Point], style: dict[str, Any]) -> None:
    if not points:
        return
    x, runs = np.array([point.x for point in points]), np.array([point.runs for point in points])
    value, low, high = np.array([point.estimate for point in points], float).T
    whole = int(np.flatnonzero(runs == runs.max())[-1])  # after this, some runs have ended
    axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
    axes.plot(x[: whole + 1], value[: whole + 1], markevery=max(1, len(x) // 6), **style)
    axes.plot(x[whole:], value[whole:], ":", **style | {"marker": None})
