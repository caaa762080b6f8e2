"""`toolkit eval`."""

import json
from collections.abc import Sequence
from typing import Literal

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
    *run_settings("env", "env_kwargs", "max_episode_steps"),
]


def eval_command(arguments: Sequence[str]) -> None:
    run, given = parse_command("eval", "RUN", _SETTINGS, arguments)
    as_json = given.pop("json", False)
    scores = toolkit.evaluate(run, **given)
    if as_json:
        return print(json.dumps(scores))
    print("Score: {return_mean:.1f} ± {return_std:.1f} over {episodes} episodes".format(**scores))
    for name, value in scores.items():
        if isinstance(value, float) and not name.startswith("return_"):
            print(f"{name}: {value:.4g}")
