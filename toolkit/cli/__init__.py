"""The `toolkit` command. Its help and `list` import no torch; each other command imports what it needs."""

import importlib
import sys
from collections.abc import Sequence

from toolkit.errors import InputError, exit_status, keep_output_for_results, require_posix, suggest

_COMMANDS = {
    "train": (
        "training",
        "[RECIPE] [FLAGS]",
        "Train an agent. With only --env, pick a recipe that suits it.",
    ),
    "resume": ("training", "RUN [FLAGS]", "Continue a run, to its budget or to a new --frames."),
    "eval": ("evaluating", "RUN [FLAGS]", "Score a run's policy."),
    "match": ("playing", "RUN OTHER", "Play a game's policy against another run's, or against random moves."),
    "play": ("playing", "RUN [--seat SEAT]", "Play a game against a run's policy, in the terminal."),
    "sweep": ("studies", "RECIPE... --out DIR", "Train many recipes, settings and seeds side by side."),
    "compare": ("studies", "DIR... [FLAGS]", "Judge methods on each task and across tasks, and draw them."),
    "diagnose": ("studies", "RUN [--json]", "Say why a run may not be learning."),
    "video": ("evaluating", "RUN [--to FILE]", "Record a run's policy as MP4 or GIF."),
    "export": ("evaluating", "RUN --to FILE", "Write a run's policy as ONNX or a torch program."),
    "check": ("trying", "ENV [FLAGS]", "Try an env, and say what is wrong with it."),
    "import": ("converting", "FILE --out RUN", "Turn another program's checkpoint into a run."),
    "scenes": ("converting", "--out DIR", "Generate rooms for the navigation task."),
    "list": ("recipes", "", "Show the recipes and their presets."),
    "copy": ("recipes", "RECIPE [--to FILE]", "Copy a recipe out, to edit it."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if arguments is None:
        keep_output_for_results()
    with exit_status():
        if name in ("-h", "--help"):
            print(_help())
        elif name not in _COMMANDS:
            raise InputError(f"There is no command {name!r}.{suggest(name, _COMMANDS)} See `toolkit --help`.")
        else:
            require_posix()
            module = importlib.import_module(f"toolkit.cli.{_COMMANDS[name][0]}")
            getattr(module, f"{name}_command")(rest)


def _help() -> str:
    lines = [f"  toolkit {f'{name} {usage}':<28}{about}" for name, (_, usage, about) in _COMMANDS.items()]
    footer = "RUN is a run folder or one checkpoint file. Add --help to a command to see its flags."
    return "\n".join(["Parallel actor-critic reinforcement learning.", "", *lines, "", footer])
