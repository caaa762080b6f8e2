"""What is checked and claimed before a run trains."""

from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from toolkit.config.base import BaseConfig
from toolkit.config.groups import CostSettings
from toolkit.config.learning_groups import DataSettings, GameSettings, TeamSettings
from toolkit.envs import EnvSource
from toolkit.envs.info_numbers import entries
from toolkit.envs.source import NO_ENV
from toolkit.envs.vector import make_batch
from toolkit.errors import InputError, notice, suggest
from toolkit.logs.stand_in import stand_in
from toolkit.logs.tables import is_table, layout_of
from toolkit.models.distribution import uniform_actions
from toolkit.parallel.isolation import env_code, process_kept
from toolkit.parallel.watchdog import beat
from toolkit.run.evaluation import may_play_randomly
from toolkit.run.loading import require_fit, restore_transforms
from toolkit.run.state import RunState
from toolkit.spaces import MASK
from toolkit.spaces.joint import TeamSpaces
from toolkit.store.checkpoint import Checkpoint
from toolkit.store.folder import RunFolder
from toolkit.store.migrations import migrate_folder

_STEPS_TO_SEE_A_COST = 2_000


def env_of(config: BaseConfig) -> EnvSource:
    if config.env == NO_ENV and isinstance(config, DataSettings):
        return stand_in(config)
    return EnvSource.from_settings(vars(config))


def columns_of(config: BaseConfig) -> dict[str, Any]:
    if isinstance(config, DataSettings) and config.data and is_table(config.data):
        return layout_of(config.data, config.columns)
    return {}


def require_kind(config: BaseConfig, env: EnvSource) -> None:
    if isinstance(config, GameSettings) != bool(env.game):
        if env.game:
            raise InputError(
                f"{env.name} is turn-based, so use the recipe selfplay. If it changes only after all its "
                "agents have moved, set metadata['is_parallelizable'], and mappo takes it too."
            )
        found = "its agents act all at once. Use mappo" if env.team else "it has one agent. Use ppo"
        raise InputError(f"{config.recipe} needs a turn-based game, and {env.name} is none: {found}.")
    has_agents, trains_team = isinstance(env.spaces, TeamSpaces), isinstance(config, TeamSettings)
    if has_agents and not trains_team:
        raise InputError(
            f"{env.name} has several agents, and {config.recipe} trains one. Use the recipe mappo."
        )
    if trains_team and not has_agents:
        raise InputError(
            f"{config.recipe} needs an env with several agents, and {env.name} has one agent. Use ppo."
        )


def require_cost(config: BaseConfig, env: EnvSource) -> None:
    """A mistyped name would cost nothing, and so every policy would seem to keep the limit."""
    if not isinstance(config, CostSettings) or not may_play_randomly(config, env):
        return
    generator, known = np.random.default_rng(0), dict[str, Any]()
    with process_kept(), env_code("The env", config.env_timeout), closing(make_batch(env, [0])) as envs:
        for _ in range(_STEPS_TO_SEE_A_COST):
            envs.step(uniform_actions(env.spaces, generator, 1, envs.observations.get(MASK)))
            if envs.has_given(config.cost):
                return
            beat()
            known |= dict(entries(envs.last_info)) if envs.take_episodes() else {}
    raise InputError(
        f"In {_STEPS_TO_SEE_A_COST:,} random steps, the env's info has had no {config.cost}."
        f"{suggest(config.cost, known)} Name its key with --cost, or have each step give it, if only as 0."
    )


def claim_folder(config: BaseConfig, env: EnvSource, held: ExitStack) -> RunFolder:
    labels = (config.recipe, env.name.rpartition(":")[2], f"seed{config.seed}")
    folder = RunFolder(config.out) if config.out else RunFolder.new(*labels)
    held.callback(folder.release)
    folder.claim(config.resume)
    return folder


def resume(config: BaseConfig, env: EnvSource, folder: RunFolder, state: RunState) -> Checkpoint | None:
    """The checkpoint that `state` and `env` now go on from, if there is one."""
    checkpoint = folder.last_checkpoint() if config.resume else None
    if checkpoint:
        state.resume_from(checkpoint)
        require_fit(env, checkpoint)
        restore_transforms(env, checkpoint)
        migrate_folder(folder.path, checkpoint["format_version"])
    if not checkpoint:
        require_cost(config, env)
    for sentence in env.lost_state():
        if not checkpoint:
            raise InputError(sentence)
        notice(f"warning: {sentence}")  # a run that has begun must be able to go on
    return checkpoint
