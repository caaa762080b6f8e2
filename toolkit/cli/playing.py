"""`toolkit match` and `toolkit play`."""

import dataclasses
import json
from collections.abc import Sequence

import toolkit
from toolkit.cli.arguments import parse_command, run_settings
from toolkit.cli.opening import OPENING, SAMPLE
from toolkit.config.fields import Setting
from toolkit.errors import InputError

_SHARED = [SAMPLE, *OPENING, *run_settings("env", "env_kwargs", "max_episode_steps")]


def match_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("games", int, 1_000, "How many to play, shared among the sides.", least=1),
        Setting("opening", int | None, None, "Random moves first. By default 2 if nobody samples.", least=0),
        Setting("seed", int, 0, "Seeds the games.", least=0),
        Setting("json", bool, False, "Print one JSON object."),
    ]
    has_other = len(arguments) > 1 and not any(word.startswith("-") for word in arguments[:2])
    run, given = parse_command(
        "match", "RUN OTHER", [*settings, *_SHARED], [*arguments[:1], *arguments[1 + has_other :]]
    )
    if not has_other:
        raise InputError("Name a rival too, which is a run or random: toolkit match RUN OTHER [FLAGS].")
    as_json = given.pop("json", False)
    result = toolkit.match(run, arguments[1], **given)
    print(json.dumps(dataclasses.asdict(result)) if as_json else result)


def play_command(arguments: Sequence[str]) -> None:
    settings = [
        Setting("seat", str, "0", "Yours, by name or by number from 0."),
        Setting("seed", int | None, None, "Seeds the game. By default each is new.", least=0),
    ]
    run, given = parse_command("play", "RUN", [*settings, *_SHARED], arguments)
    from toolkit.experiments.terminal import play

    play(run, **given)
