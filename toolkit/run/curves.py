"""`curves.png`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.run.checkpoint import replacing
from toolkit.run.fonts import one_notice_for_missing_letters
from toolkit.run.metrics import Row

_PANELS = {
    "Return": {"episode_return": "training", "eval_return": "evaluation"},
    "Policy loss": {"loss_policy": "", "loss_actor": ""},
    "Value loss": {"loss_value": "", "loss_qvalue": ""},
    "Entropy": {"entropy": ""},
    "Explained variance": {"explained_variance": ""},
    "Frames a second": {"fps": ""},
}
_MOST_POINTS = 200


def draw_curves(rows: Sequence[Row], title: str, path: Path) -> None:
    # Imported late because it takes a second. `Figure` needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = {name: lines for name, lines in _PANELS.items() if any(k in row for row in rows for k in lines)}
    columns = max(1, (len(panels) + 1) // 2)
    figure = Figure(figsize=(4 * columns, 6))
    figure.subplots_adjust(left=0.2 / columns, right=0.98, bottom=0.08, top=0.89, hspace=0.42, wspace=0.26)
    figure.suptitle(title.encode(errors="backslashreplace").decode(), parse_math=False)
    for position, (name, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, columns, position, title=name, xlabel="frames")
        for key, label in lines.items():
            points = np.array([(row["frames"], row[key]) for row in rows if key in row]).reshape(-1, 2)
            if not (len(points) or label):
                continue
            if len(points) > _MOST_POINTS:
                points = np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])
            axes.plot(*points.T, "o-" if len(points) < 30 else "-", label=label, linewidth=1.2, markersize=4)
        if any(lines.values()):
            axes.legend(frameon=False)
        if "explained_variance" in lines:
            axes.set_ylim(-1, 1.05)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    with replacing(path) as file, one_notice_for_missing_letters():
        figure.savefig(file, format="png", dpi=100)
