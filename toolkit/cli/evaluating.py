"""`toolkit eval`, `toolkit video` and `toolkit export`."""

import json
from collections.abc import Sequence
from typing import Any, Literal

import toolkit
from toolkit.cli.arguments import parse_command, run_settings
from toolkit.cli.opening import OPENING, SAMPLE
from toolkit.config.fields import Setting
from toolkit.errors import InputError
from toolkit.experiments.tables import aligned

_PLAYING = [
    Setting("seed", int, 0, "Seeds the episodes.", least=0),
    SAMPLE,
    *OPENING,
    *run_settings("env", "env_kwargs", "reset_kwargs", "scenes", "targets", "max_episode_steps", "wrappers"),
]


def video_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("to", str, "video.mp4", "The new .mp4 or .gif file."),
        Setting("episodes", int, 1, "How many episodes to play.", least=1),
        Setting("fps", float | None, None, "Frames a second. By default the env's.", above=0),
    ]
    run, given = parse_command("video", "RUN", [*settings, *_PLAYING], arguments)
    print(toolkit.record_video(run, **given))


def export_command(arguments: Sequence[str]) -> None:
    to = Setting("to", str, None, "The new .onnx or .pt2 file.")
    also = Setting("with", tuple[Literal["value", "probabilities"], ...], (), "More outputs.")
    seat = Setting("seat", str | None, None, "In a game whose seats have their own policies, whose.")
    run, given = parse_command("export", "RUN", [to, also, seat, SAMPLE, *OPENING], arguments)
    if "to" not in given:
        raise InputError("Name the file to write with --to, such as policy.onnx or policy.pt2.")
    print(toolkit.export(run, also=given.pop("with", ()), **given))


def eval_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("episodes", int, 10, "How many episodes to play; of a game, as in the run.", least=1),
        Setting("json", bool, False, "Print one JSON object."),
        Setting("device", str, "cpu", "auto, cpu, cuda or cuda:N."),
        Setting("record", str | None, None, "Write the steps to this .npz file, which --data reads."),
        Setting("data", str | None, None, "Estimate the return from this log, and play nothing."),
        Setting("columns", dict[str, Any], {}, "That table's columns. By default as in the run."),
        *run_settings("info_sum"),
    ]
    run, given = parse_command("eval", "RUN", [*settings, *_PLAYING], arguments)
    from toolkit.run.result import score_text

    as_json = given.pop("json", False)
    scores = toolkit.evaluate(run, **given)
    if as_json:
        return print(json.dumps(scores))
    print(f"Score: {score_text(scores)}")
    if "return_mean" in scores:
        print(_table(scores))


def _table(scores: dict[str, Any]) -> str:
    """The other means. One named `figure/task` goes in that task's row."""
    rows: dict[str, dict[str, str]] = {"all": {}}
    for name, value in scores.items():
        if isinstance(value, float) and name not in ("return_mean", "return_std"):
            figure, _, task = name.partition("/")
            rows.setdefault(task or "all", {})[figure] = f"{value:.4g}"
    figures = list(dict.fromkeys(figure for row in rows.values() for figure in row))
    lines = [
        ["", *figures],
        *([task, *(row.get(figure, "") for figure in figures)] for task, row in rows.items()),
    ]
    return aligned(lines)
