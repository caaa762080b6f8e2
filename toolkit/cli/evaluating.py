"""`toolkit eval`."""

import json
from collections.abc import Sequence
from typing import Any, Literal

import toolkit
from toolkit.cli.arguments import parse_command, run_settings
from toolkit.config.fields import Setting

_SETTINGS = [
    Setting("episodes", int, 10, "How many episodes to play.", least=1),
    Setting("seed", int, 0, "Seeds the episodes.", least=0),
    Setting("sample", bool, False, "Sample actions instead of taking the most likely."),
    Setting("checkpoint", Literal["last", "best"], "last", "Which of a folder's checkpoints to use."),
    Setting("json", bool, False, "Print one JSON object."),
    Setting("device", str, "cpu", "auto, cpu, cuda or cuda:N."),
    Setting("trust_code", bool, False, "Import the code that the run names."),
    *run_settings("env", "env_kwargs", "reset_kwargs", "scenes", "targets", "max_episode_steps"),
    *run_settings("wrappers", "network", "encoder"),
]


def eval_command(arguments: Sequence[str]) -> None:
    run, given = parse_command("eval", "RUN", _SETTINGS, arguments)
    as_json = given.pop("json", False)
    scores = toolkit.evaluate(run, **given)
    if as_json:
        return print(json.dumps(scores))
    print("Score: {return_mean:.1f} ± {return_std:.1f} over {episodes} episodes".format(**scores))
    print(_table(scores))


def _table(scores: dict[str, Any]) -> str:
    """The other means. One named `figure/task` goes in that task's row."""
    rows: dict[str, dict[str, str]] = {"all": {}}
    for name, value in scores.items():
        if isinstance(value, float) and not name.startswith("return_"):
            figure, _, task = name.partition("/")
            rows.setdefault(task or "all", {})[figure] = f"{value:.4g}"
    figures = list(dict.fromkeys(figure for row in rows.values() for figure in row))
    lines = [
        ["", *figures],
        *([task, *(row.get(figure, "") for figure in figures)] for task, row in rows.items()),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
