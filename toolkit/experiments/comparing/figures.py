"""A comparison's figures, sized for the full width of a paper's page."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from toolkit.errors import printable
from toolkit.experiments.comparing.estimates import Point
from toolkit.experiments.comparing.results import TITLES
from toolkit.run.fonts import one_notice_for_missing_letters

# Okabe and Ito's colours, which stay apart under colour blindness. Markers keep them apart in grey.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^DvPX*<>"
_NAMES = {
    "frames": "Frames",
    "wall_s": "Wall time (s)",
    "episode_return": "Training return",
    "eval_return": "Evaluation return",
    "normalised_episode_return": "Normalised training return (IQM)",
    "normalised_eval_return": "Normalised evaluation return (IQM)",
}
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,
    "text.usetex": False,
}
_MOST_BARS = 15
Pictures = dict[str, bytes]
"""One figure as `png`, `pdf` and `svg`."""


class Line(NamedTuple):
    label: str
    method: str
    task: str
    axis: str
    points: list[Point]


def draw_curves(lines: Sequence[Line], methods: Sequence[str], metric: str) -> Pictures:
    """One row for each task. A method has one look in every figure, by its place in `methods`."""
    tasks = list(dict.fromkeys(line.task for line in lines))
    own = {task: list(dict.fromkeys(line.method for line in lines if line.task == task)) for task in tasks}
    heights = [2.7 + 0.18 * _legend(own[task])[2] for task in tasks]
    with _figure(sum(heights)) as (figure, pictures):
        rows = figure.subfigures(len(tasks), squeeze=False, height_ratios=heights)[:, 0]
        for task, row in zip(tasks, rows, strict=True):
            row.suptitle(printable(task), fontsize=10)
            panels = dict(zip(("frames", "wall_s"), row.subplots(1, 2, sharey=True), strict=True))
            for line in (line for line in lines if line.task == task):
                _draw_line(panels[line.axis], line.points, _style(methods.index(line.method)))
            for axis, axes in panels.items():
                axes.set_xlabel(_NAMES[axis])
                axes.set_xlim(left=0)
                axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            panels["frames"].xaxis.set_major_formatter(EngFormatter(sep="", useMathText=False))
            panels["frames"].set_ylabel(_NAMES.get(metric, printable(metric)))
            _add_legend(row, own[task], methods)
    return pictures


def draw_aggregate(aggregate: Sequence[dict[str, Any]], methods: Sequence[str]) -> Pictures:
    names = [textwrap.fill(printable(row["method"]), 28) for row in aggregate]
    with _figure(0.9 + sum(0.16 + 0.14 * len(name.splitlines()) for name in names)) as (figure, pictures):
        for (name, title), axes in zip(TITLES.items(), figure.subplots(1, 4, sharey=True), strict=True):
            for place, row in enumerate(aggregate):
                ends = (row[f"{name}_low"], row[f"{name}_high"])
                _draw_bar(axes, place, row[name], *ends, methods.index(row["method"]))
            axes.set_title(title, fontsize=9)
            axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
            axes.set_yticks(range(len(names)), names)
            axes.set_ylim(len(names) - 0.5, -0.5)
        figure.supxlabel("Normalised score", fontsize=9)
    return pictures


def draw_profiles(lines: Sequence[Line], pairs: Sequence[dict[str, Any]], methods: Sequence[str]) -> Pictures:
    """The performance profiles, beside the first of the probabilities of improvement."""
    own, pairs = [line.method for line in lines], pairs[:_MOST_BARS]
    with _figure(max(2.7, 0.4 * len(pairs)) + 0.18 * _legend(own)[2]) as (figure, pictures):
        left, *others = figure.subplots(1, 1 + bool(pairs), squeeze=False)[0]
        for line in lines:
            _draw_line(left, line.points, _style(methods.index(line.method)))
        left.set(xlabel="Normalised score", ylabel="Share of runs above it", ylim=(-0.02, 1.02))
        for right in others:
            for place, pair in enumerate(pairs):
                ends = (pair["ci_low"], pair["ci_high"])
                _draw_bar(right, place, pair["probability"], *ends, methods.index(pair["first"]))
            names = [f"{printable(p['first'])[:40]}\nover {printable(p['second'])[:35]}" for p in pairs]
            right.set_yticks(range(len(pairs)), names, fontsize=8)
            right.axvline(0.5, color="grey", linestyle="--", linewidth=0.8)
            right.set(xlabel="Probability of improvement", xlim=(-0.02, 1.02), ylim=(len(pairs) - 0.5, -0.5))
        _add_legend(figure, own, methods)
    return pictures


@contextmanager
def _figure(height: float) -> Iterator[tuple[Figure, Pictures]]:
    """The pictures are filled in when the block ends."""
    with matplotlib.rc_context(_STYLE), one_notice_for_missing_letters():
        figure, pictures = Figure(figsize=(7, height), layout="constrained"), Pictures()
        yield figure, pictures
        for kind in ("png", "pdf", "svg"):
            figure.savefig(file := io.BytesIO(), format=kind, dpi=220)
            pictures[kind] = file.getvalue()


def _add_legend(figure: Any, own: list[str], methods: Sequence[str]) -> None:
    names, columns, _ = _legend(own)
    handles = [Line2D([], [], **_style(methods.index(method))) for method in own]
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)


def _draw_bar(axes: Any, place: int, value: float, low: float | None, high: Any, index: int) -> None:
    if low is not None:
        axes.barh(place, high - low, 0.55, low, color=_style(index)["color"], alpha=0.55)
        axes.use_sticky_edges = False
    axes.vlines(value, place - 0.28, place + 0.28, color="black", linewidth=1.3)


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
