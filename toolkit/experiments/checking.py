"""Trying an env out before training on it."""

import importlib.util
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import check_env as gymnasium_check
from torch import nn

from toolkit.config import RunConfig
from toolkit.envs import EnvSource
from toolkit.envs.adapters.from_aec import FromAEC
from toolkit.envs.adapters.from_pettingzoo import FromPettingZoo
from toolkit.envs.info_numbers import Episode, as_number, entries, is_summed, logged_as
from toolkit.errors import printable
from toolkit.experiments.choosing import choose
from toolkit.experiments.random_play import Played, play_randomly
from toolkit.models import ActorCritic, Players, Team
from toolkit.models.architecture import Architecture
from toolkit.parallel.isolation import env_code, process_kept
from toolkit.recipes import mappo, ppo, selfplay
from toolkit.run.building import architecture_for
from toolkit.run.limits import require_room
from toolkit.spaces import Spaces
from toolkit.spaces.game import GameSpaces
from toolkit.spaces.joint import TeamSpaces

_MOST_STEPS, _MOST_SECONDS = 3_000, 3.0
_MANY_INPUTS = 20_000


@dataclass
class EnvReport:
    """`errors` stop or spoil training. `warnings` are worth a look."""

    facts: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{name}: {text}" for name, text in self.facts.items()]
        problems = [f"Error: {text}" for text in self.errors] + [f"Warning: {text}" for text in self.warnings]
        text = "\n".join(lines + (problems or ["No problems found."]))
        return "\n".join(map(printable, text.split("\n")))


@process_kept()
def check_env(env: str | Callable[..., Any], **settings: Any) -> EnvReport:
    """Describe an env and the network that would be built for it, time it, and list its problems."""
    config, report = RunConfig(env=env, preset="none", **settings), EnvReport()
    source = EnvSource.from_settings(vars(config))
    require_room(config, source.spaces, source.steps_as_one)
    lost = source.lost_state()
    if source.transforms:
        source.transforms.is_shared = True  # as it would be under the collector that it needs
    report.errors += source.lost_state()
    report.warnings += [sentence for sentence in lost if sentence not in report.errors]
    report.warnings += source.transform_warnings(1)
    spaces, report.facts = source.spaces, {"Env": source.name}
    if isinstance(spaces, TeamSpaces):
        report.facts |= _of_team(spaces, mappo.Config(env=env, preset="none", **settings))
    elif source.game:
        report.facts |= _of_game(source.game, selfplay.Config(env=env, preset="none", **settings))
    else:
        model = ActorCritic(spaces, architecture_for(ppo.Config(env=env, preset="none", **settings), source))
        report.facts |= _of_agent(spaces, model)
        report.facts["Network"] = "with ppo, " + report.facts["Network"]
        report.warnings += _wide_layers(model)
    try:
        played = play_randomly(source, config.env_timeout, _MOST_STEPS, _MOST_SECONDS)
    except Exception as error:
        report.errors.append(" ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]))
    else:
        _describe_play(source, played, report)
        report.facts["Recipe"] = "{}, as {}".format(*choose(source, settings, lambda: played.seconds_a_frame))
        with env_code("The env", config.env_timeout):
            _run_upstream_checker(source, report)
    return report


def _of_agent(spaces: Spaces, model: ActorCritic) -> dict[str, str]:
    return {
        "Observations": "".join(f"\n  {x.key}: {x.kind}, {_one_line(x.space)}" for x in spaces.leaves),
        "Actions": _one_line(spaces.action_space) + (", masked" if spaces.masked else ""),
        "Network": f"{sum(p.numel() for p in model.parameters()):,} parameters\n{model.network}",
    }


def _wide_layers(model: ActorCritic) -> list[str]:
    layers = [part for part in model.modules() if isinstance(part, nn.Linear)]
    if (widest := max((layer.in_features for layer in layers), default=0)) < _MANY_INPUTS:
        return []
    if model.spaces.has_images:
        fix = "Shrink the images with --frame-size 84"
    else:
        fix = "If the observation is a picture, give it as uint8 and use --frame-size. Or else use --encoder"
    return [f"A layer has {widest:,} inputs, so it will be slow and need many frames. {fix}."]


def _of_team(spaces: TeamSpaces, config: RunConfig) -> dict[str, str]:
    team = Team(spaces, Architecture.from_config(config), share=True, central=config.network == "towers")
    state = "none, so a central critic sees all observations" if spaces.state is None else spaces.state
    facts = {"State": _one_line(state)}
    for title, names in spaces.groups.items():
        own = {"Agents": ", ".join(names)} | _of_agent(spaces.agents[names[0]], team.policies[title])
        facts |= {f"{name} of group {title}": text for name, text in own.items()}
    return facts


def _of_game(spaces: GameSpaces, config: RunConfig) -> dict[str, str]:
    players = Players.from_config(spaces, config)
    hidden = "hidden, or not said to be perfect, so the trained policy samples its moves"
    facts = {"Information": hidden if spaces.is_hidden else "perfect, so the trained policy is greedy"}
    for title, names in spaces.groups.items():
        own = {"Seats": ", ".join(names)} | _of_agent(spaces.seats[names[0]], players.policies[title])
        facts |= {f"{name} of group {title}": text for name, text in own.items()}
    return facts


def _describe_play(source: EnvSource, played: Played, report: EnvReport) -> None:
    episodes, steps, place = played.episodes, played.steps, "two envs" if played.envs > 1 else "one env"
    report.facts["Speed"] = f"{1 / played.seconds_a_frame:,.0f} steps a second, in {place}"
    if episodes:
        returns, lengths = (np.mean([episode[key] for episode in episodes]) for key in ("return", "length"))
        report.facts["Random actions"] = (
            f"return {returns:.4g} in {lengths:.4g} steps, over {len(episodes)} episodes"
        )
        report.facts |= _what_is_logged(episodes, played.last_info, source.info_sum)
    elif not source.step_limit:
        report.warnings.append(f"No episode ended in {steps:,} steps. Consider --max-episode-steps.")
    for seat, name in enumerate(source.game.seats if source.game else ()):
        if seat not in played.movers:
            report.warnings.append(f"{name} had no turn in {steps:,} moves. Does step set agent_selection?")
    if not played.was_paid:
        report.warnings.append(
            f"Random actions earned no reward in {steps:,} steps, so learning may be slow."
        )


def _what_is_logged(
    episodes: list[Episode], info: Mapping[str, Any], summed: Sequence[str]
) -> dict[str, str]:
    names = dict.fromkeys(
        name for episode in episodes for name in episode if name not in ("return", "length")
    )
    sums = {name for name in names if is_summed(name, [*summed, *map(logged_as, summed)])}
    lists = {
        "Logged, as an episode's sum": [name for name in names if name in sums],
        "Logged, as its last value (--info-sum KEY sums one)": [name for name in names if name not in sums],
        "In info but not logged, as it is not one number": [
            name for name, value in entries(info) if as_number(value) is None
        ],
    }
    return {title: ", ".join(own) for title, own in lists.items() if own}


def _run_upstream_checker(source: EnvSource, report: EnvReport) -> None:
    """Its findings are warnings: it is stricter than the toolkit, and it ignores masks."""
    # A simulator cannot be seeded as Gymnasium asks.
    if source.facts.is_simulator or (source.game and not isinstance(source.trial.unwrapped, FromAEC)):
        return
    with closing(source.make()) as env, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "The old environment creation API")  # of PettingZoo's own modules
        warnings.filterwarnings("ignore", ".*symmetric and normalized space")  # the toolkit scales actions
        if source.game:  # these are remarks on style
            warnings.filterwarnings("ignore", module="pettingzoo.test")
        team = env.unwrapped if isinstance(env.unwrapped, FromPettingZoo | FromAEC) else None
        try:
            if team is None:
                gymnasium_check(env, skip_render_check=True, skip_close_check=True)
            elif importlib.util.find_spec("pettingzoo"):
                from pettingzoo.test import api_test, parallel_api_test

                with redirect_stdout(None):
                    (api_test if source.game else parallel_api_test)(team._env, num_cycles=100)
        except Exception as error:
            whose = "Gymnasium" if team is None else "PettingZoo"
            report.warnings.append(f"{whose}'s checker stopped: {_one_line(error) or type(error).__name__}")
    found = (re.sub(r"\x1b\[\d+m|WARN: ", "", _one_line(warning.message)) for warning in caught)
    report.warnings += [text for text in dict.fromkeys(found) if "unwrapped version" not in text]


def _one_line(value: object) -> str:
    return " ".join(str(value).split())[:300]
