"""The recipe that suits an env and a budget, for `toolkit train` with none named."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from toolkit.config import RunConfig
from toolkit.config.fields import flag, settings_of
from toolkit.config.presets import presets_of
from toolkit.envs import EnvSource
from toolkit.errors import InputError
from toolkit.experiments.random_play import play_randomly
from toolkit.parallel.isolation import process_kept
from toolkit.recipes import csac, mappo, ppo, selfplay
from toolkit.spaces import Spaces
from toolkit.spaces.joint import TeamSpaces

CONFIGS = {"mappo": mappo.Config, "csac": csac.Config, "ppo": ppo.Config, "selfplay": selfplay.Config}
_FEW_FRAMES = 200_000  # with fewer, ppo has only begun on most tasks
# csac needs far fewer frames than ppo, so it is sooner done where a step costs as much as its update.
_COSTLY_STEP, _COSTLY_STEP_WITH_IMAGES = 0.002, 0.02  # seconds
_TIMED_STEPS, _TIMED_SECONDS = 300, 1.0


class Choice(NamedTuple):
    recipe: str
    reason: str


@process_kept()
def choose_for(given: Mapping[str, Any]) -> Choice:
    """`given` are the checked settings that the user typed."""
    declared = settings_of(RunConfig)
    of_env = [name for name in given if name in declared and declared[name].group in ("Env", "Navigation")]
    config = RunConfig(preset="none", **{name: given[name] for name in of_env})
    source, timeout = EnvSource.from_settings(vars(config)), given.get("env_timeout", config.env_timeout)
    return choose(
        source, given, lambda: play_randomly(source, timeout, _TIMED_STEPS, _TIMED_SECONDS).seconds_a_frame
    )


def choose(source: EnvSource, given: Mapping[str, Any], time_a_step: Callable[[], float]) -> Choice:
    """The env is stepped only if nothing else decides, because it may be a robot."""
    spaces = source.spaces
    if source.game:
        return Choice("selfplay", f"the env is a game of {len(source.game.seats)} players, played in turns")
    if isinstance(spaces, TeamSpaces):
        return Choice("mappo", f"the env has {len(spaces.agents)} agents")
    if not _suits_csac(spaces):
        return Choice("ppo", "the actions are neither one choice nor numbers between finite bounds")
    for_ppo, for_csac = _only_for("ppo", "csac", given), _only_for("csac", "ppo", given)
    if for_ppo and for_csac:
        raise InputError(f"{for_ppo[0]} is for ppo, and {for_csac[0]} is for csac. Leave one out.")
    if for_ppo or for_csac:
        return Choice("ppo" if for_ppo else "csac", f"it has {(for_ppo or for_csac)[0]}")
    if source.facts.is_simulator or source.facts.privileged_keys:
        return Choice("ppo", "the env is a batched simulator, whose frames are cheap")
    if given.get("frames", np.inf) <= _FEW_FRAMES:
        return Choice("csac", f"{given['frames']:,} frames are few, and it learns the most from each")
    seconds = time_a_step()
    speed = f"the env makes {1 / seconds:,.{0 if seconds < 0.1 else 2}f} steps a second"
    if seconds > (_COSTLY_STEP_WITH_IMAGES if spaces.has_images else _COSTLY_STEP):
        return Choice("csac", f"{speed}, so frames are costly, and it learns the most from each")
    return Choice("ppo", f"{speed}, so frames are cheap, and it learns the most in a second")


def _only_for(recipe: str, other: str, given: Mapping[str, Any]) -> list[str]:
    """The given flags that `other` would refuse."""
    own = settings_of(CONFIGS[recipe]).keys() - settings_of(CONFIGS[other]).keys()
    flags = [flag(name) for name in sorted(given.keys() & own)]
    if given.get("preset") in presets_of(recipe).keys() - presets_of(other).keys():
        flags.append(f"--preset {given['preset']}")
    if other == "csac" and given.get("normalize_rewards") is False:
        flags.append("--no-normalize-rewards")
    return flags


def _suits_csac(spaces: Spaces) -> bool:
    if spaces.choices:
        return len(spaces.choices) == 1 and not spaces.continuous
    try:
        return bool(spaces.bounds)
    except InputError:
        return False
