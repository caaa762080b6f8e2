"""`curves.png`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.files import replacing
from toolkit.run.fonts import one_notice_for_missing_letters
from toolkit.store.rows import Row

_PANELS = {
    "Return": {"episode_return": "training", "eval_return": "evaluation"},
    "Policy loss": {"loss_policy": "", "loss_actor": ""},
    "Validation loss": {"validation_loss": ""},
    "Value loss": {"loss_value": "", "loss_qvalue": ""},
    "Entropy": {"entropy": ""},
    "Explained variance": {"explained_variance": ""},
    "Frames a second": {"fps": ""},
}
_MOST_POINTS, _MOST_OWN_PANELS = 200, 18


def _own_panels(rows: Sequence[Row]) -> dict[str, dict[str, str]]:
    """For the env's own figures. Those with a slash break one down by task, and are left to the summary."""
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith(("episode_", "eval_")))
    names = dict.fromkeys(key.partition("_")[2] for key in keys if "/" not in key)
    own = [name for name in names if name not in ("return", "return_std", "length")][:_MOST_OWN_PANELS]
    return {name: {f"episode_{name}": "training", f"eval_{name}": "evaluation"} for name in own}


def draw_curves(rows: Sequence[Row], title: str, path: Path, random_return: float | None = None) -> None:
    # Imported late because it takes a second. `Figure` needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = {name: lines for name, lines in _PANELS.items() if any(k in row for row in rows for k in lines)}
    panels |= _own_panels(rows)
    columns = min(4, max(1, (len(panels) + 1) // 2))
    height = max(2, -(-len(panels) // columns))
    figure = Figure(figsize=(4 * columns, 3 * height))
    margins = {"left": 0.2 / columns, "right": 0.98, "bottom": 0.16 / height, "top": 1 - 0.22 / height}
    figure.subplots_adjust(**margins, hspace=0.42, wspace=0.26)
    figure.suptitle(title.encode(errors="backslashreplace").decode(), parse_math=False)
    for position, (name, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, columns, position, xlabel="frames")
        axes.set_title(name.encode(errors="backslashreplace").decode()[:40], parse_math=False)
        for key, label in lines.items():
            points = np.array([(row["frames"], row[key]) for row in rows if key in row]).reshape(-1, 2)
            if not (len(points) or label):
                continue
            if len(points) > _MOST_POINTS:
                points = np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])
            axes.plot(*points.T, "o-" if len(points) < 30 else "-", label=label, linewidth=1.2, markersize=4)
        if "episode_return" in lines and random_return is not None:
            axes.axhline(random_return, color="grey", linestyle="--", linewidth=1, label="random actions")
        if any(lines.values()):
            axes.legend(frameon=False)
        if "explained_variance" in lines:
            axes.set_ylim(-1, 1.05)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    with replacing(path) as file, one_notice_for_missing_letters(is_redrawn=True):
        figure.savefig(file, format="png", dpi=100)
