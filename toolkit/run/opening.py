"""What is checked and claimed before a run trains."""

from contextlib import ExitStack

from toolkit.config.base import BaseConfig
from toolkit.config.learning_groups import TeamSettings
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.run.loading import require_fit, restore_transforms
from toolkit.run.state import RunState
from toolkit.spaces.joint import TeamSpaces
from toolkit.store.checkpoint import Checkpoint
from toolkit.store.folder import RunFolder
from toolkit.store.migrations import migrate_folder


def require_kind(config: BaseConfig, env: EnvSource) -> None:
    has_agents, trains_team = isinstance(env.spaces, TeamSpaces), isinstance(config, TeamSettings)
    if has_agents and not trains_team:
        raise InputError(
            f"{env.name} has several agents, and {config.recipe} trains one. Use the recipe mappo."
        )
    if trains_team and not has_agents:
        raise InputError(
            f"{config.recipe} needs an env with several agents, and {env.name} has one agent. Use ppo."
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
    for sentence in env.lost_state():
        if not checkpoint:
            raise InputError(sentence)
        notice(f"warning: {sentence}")  # a run that has begun must be able to go on
    return checkpoint
