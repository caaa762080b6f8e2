"""Using a stored run. Nothing here writes to it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from toolkit.config import RunConfig
from toolkit.config.fields import Setting, check_all
from toolkit.config.files import from_stored, layered, require_trust
from toolkit.envs import EnvSource
from toolkit.errors import InputError
from toolkit.models import ActorCritic, Policy
from toolkit.run.checkpoint import Checkpoint
from toolkit.run.evaluation import play_episodes
from toolkit.run.folder import open_checkpoint
from toolkit.run.hardware import pick_device


def load_policy(
    run: str | Path,
    *,
    checkpoint: Literal["last", "best"] = "last",
    device: str = "cpu",
    seed: int | None = None,
) -> Policy:
    """The policy in a run folder or a checkpoint file. It needs no env. `seed` seeds its sampling."""
    return Policy(_stored_model(open_checkpoint(run, checkpoint), device), seed)


def evaluate(
    run: str | Path,
    *,
    episodes: int = 10,
    seed: int = 0,
    sample: bool = False,
    checkpoint: Literal["last", "best"] = "last",
    env: str | Callable[..., Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    reset_kwargs: Mapping[str, Any] | None = None,
    scenes: str | Path | None = None,
    targets: Sequence[str] | None = None,
    device: str = "cpu",
    trust_code: bool = False,
) -> dict[str, Any]:
    """Play a stored policy, greedily unless `sample`, in the run's env or the one given.

    Returns `episodes`, `return_mean`, `return_std`, `length_mean`, `returns`, and the mean of each number in
    the episodes' last `info`.
    """
    episodes = Setting("episodes", int, None, least=1).check(episodes)
    changes: dict[str, Any] = {
        "seed": seed,
        "env": env,
        "env_kwargs": env_kwargs,
        "max_episode_steps": max_episode_steps,
    }
    changes |= {"reset_kwargs": reset_kwargs, "scenes": scenes, "targets": targets}
    given = check_all(RunConfig, {name: value for name, value in changes.items() if value is not None})
    stored = open_checkpoint(run, checkpoint)
    settings = from_stored(stored["config"])
    require_trust(settings, given, trust_code)
    settings = layered(settings, given)
    limit = max_episode_steps or settings["eval_max_episode_steps"]
    source = EnvSource.from_settings(settings).for_evaluation(limit)
    model = _stored_model(stored, device)
    require_fit(source, model)
    return play_episodes(model, source, episodes, settings["seed"], sample)


def require_fit(source: EnvSource, model: ActorCritic) -> None:
    theirs, ours = source.spaces, model.spaces
    if not theirs.fits(ours, () if model.architecture.scene_heads else ("observation/scene",)):
        raise InputError(
            f"{source.name} has observations {theirs.observation_space} and actions {theirs.action_space}, "
            f"but the run was trained on {ours.observation_space} and {ours.action_space}. Check --env."
        )


def _stored_model(checkpoint: Checkpoint, device: str) -> ActorCritic:
    model = ActorCritic.from_description(checkpoint["model"])
    model.load_state_dict(checkpoint["model_state_dict"])
    return model.to(pick_device(device)).eval()
