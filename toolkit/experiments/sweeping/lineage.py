"""Who was copied from whom in a population, as a table and as a picture."""

import csv
import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.files import replacing


@dataclass
class Member:
    """One member in one round. `parent` is the place, in the round before, of the one it went on from."""

    run: str
    settings: dict[str, float]
    parent: int | None
    frames: int = 0  # at the round's end, once that has come
    score: float | None = None
    is_solved: bool = False
    keeps_limits: bool = True
    error: str = ""

    @property
    def standing(self) -> tuple[bool, bool, float]:
        if self.score is None:
            return self.is_solved, False, -math.inf
        return self.is_solved, self.keeps_limits, self.score


def ancestry(rounds: Sequence[Sequence[Member]], place: int) -> list[Member]:
    """From the first round to the member at `place` in the last."""
    line: list[Member] = []
    for members in reversed(rounds):
        line.insert(0, members[place])
        place = members[place].parent or 0
    return line


def write_schedule(line: Sequence[Member], path: Path) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["from_frames", "to_frames", *line[0].settings, "score", "run"])
    for start, member in zip([0, *(member.frames for member in line)], line, strict=False):
        writer.writerow([start, member.frames, *member.settings.values(), member.score, member.run])
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def draw_lineage(rounds: Sequence[Sequence[Member]], line: Sequence[Member], path: Path) -> None:
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    def point(member: Member, name: str) -> tuple[float, float]:
        value = member.settings.get(name, member.score)
        return member.frames, math.nan if value is None else value

    names = ["evaluation return", *line[0].settings]
    everyone = [member for members in rounds for member in members]
    pairs = [(old[x.parent or 0], x) for old, members in itertools.pairwise(rounds) for x in members]
    figure = Figure(figsize=(8, 2.6 * len(names)), layout="constrained")
    for name, axes in zip(names, figure.subplots(len(names), sharex=True), strict=True):
        for label, style, is_copy in (("trained on", "solid", False), ("changed copy", "dashed", True)):
            edges = [
                [point(old, name), point(new, name)] for old, new in pairs if (old.run != new.run) == is_copy
            ]
            axes.add_collection(
                LineCollection(edges, colors="0.6", linewidths=1, linestyles=style, label=label)
            )
        frames, values = zip(*(point(member, name) for member in everyone), strict=True)
        axes.plot(frames, values, ".", color="0.4")
        axes.plot(
            *zip(*(point(member, name) for member in line), strict=True), "o-", color="C3", label="winner"
        )
        axes.set(
            ylabel=name, yscale="log" if name != names[0] and 0 < 5 * min(values) < max(values) else "linear"
        )
        axes.grid(alpha=0.3)
    figure.axes[0].legend(frameon=False)
    figure.axes[-1].set_xlabel("frames of each member")
    figure.axes[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)
