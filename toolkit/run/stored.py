"""Using a stored run. Nothing here writes to it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from toolkit.config import RunConfig
from toolkit.config.base import BaseConfig, require_trust
from toolkit.config.fields import Setting, check_all
from toolkit.config.files import from_stored, layered
from toolkit.envs import EnvSource
from toolkit.errors import InputError
from toolkit.models import Agent, Policy, Team
from toolkit.models.deployed import Normalizers
from toolkit.models.kinds import rebuilt_agent, unread_keys
from toolkit.models.team_policy import TeamPolicy
from toolkit.parallel.isolation import process_kept
from toolkit.run.checkpoint import ENV_TRANSFORMS, Checkpoint
from toolkit.run.evaluation import play_episodes
from toolkit.run.folder import open_checkpoint
from toolkit.run.hardware import pick_device, torch_threads
from toolkit.run.recording import Recording
from toolkit.spaces import Spaces

_Code = str | Callable[..., Any]


def load_policy(
    run: str | Path,
    *,
    checkpoint: Literal["last", "best"] = "last",
    device: str = "cpu",
    seed: int | None = None,
    network: _Code | None = None,
    encoder: _Code | None = None,
    trust_code: bool = False,
) -> Policy:
    """The policy in a run folder or a checkpoint file. It needs no env. `seed` seeds its sampling.

    A run with your own `network` or `encoder` needs that given again, or `trust_code` to import it by name.
    For a `TensorDictAgent`, `network` is the function that makes its policy. A team's policy takes and gives
    dicts by agent.
    """
    given, trust_code = with_own_code(run, {"network": network, "encoder": encoder}, trust_code)
    stored = open_checkpoint(run, checkpoint)
    model = stored_model(stored, device, given, trust_code)
    policy = TeamPolicy(model, seed) if isinstance(model, Team) else Policy(model, seed)
    policy._normalizers = stored_normalizers(stored)
    return policy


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
    wrappers: Sequence[_Code] | None = None,
    network: _Code | None = None,
    encoder: _Code | None = None,
    device: str = "cpu",
    trust_code: bool = False,
    info_sum: Sequence[str] | None = None,
    record: str | Path | None = None,
) -> dict[str, Any]:
    """Play a stored policy, greedily unless `sample`, in the run's evaluation env or the one given.

    `run` may also be a `Result`. Returns `episodes`, `return_mean`, `return_std`, `length_mean`, `returns`,
    and the mean of each of the episodes' figures. `record` is an .npz file for the steps, which `bc` reads.
    """
    episodes = Setting("episodes", int, None, least=1, most=1_000_000).check(episodes)
    changes: dict[str, Any] = {
        "env": env,
        "env_kwargs": env_kwargs,
        "max_episode_steps": max_episode_steps,
        "seed": seed,
    }
    changes |= {"reset_kwargs": reset_kwargs, "scenes": scenes, "targets": targets}
    changes |= {"wrappers": wrappers, "network": network, "encoder": encoder, "info_sum": info_sum}
    changes, trust_code = with_own_code(run, changes, trust_code)
    model, source, settings = open_to_play(open_checkpoint(run, checkpoint), changes, device, trust_code)
    recording = Recording(record, source.spaces) if record else None
    with process_kept(), torch_threads(settings["threads"]):
        playing = (episodes, settings["seed"], sample, None, settings["env_timeout"])
        scores = play_episodes(model, source, *playing, recording)
    if recording:
        recording.write()
    return scores


def with_own_code(run: Any, given: dict[str, Any], trust_code: bool) -> tuple[dict[str, Any], bool]:
    """A `Result` has the Python objects that its run was made with, which the folder cannot hold."""
    if (own := getattr(run, "_given", None)) is None:
        return given, trust_code
    named = {name: value for name, value in given.items() if value is not None}
    return layered({name: value for name, value in own.items() if name in given and value}, named), True


def in_evaluation(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with those of the evaluation's env in place of training's."""
    kwargs = settings["env_kwargs"] | settings.get("eval_env_kwargs", {})
    own = {"env": settings.get("eval_env") or settings["env"], "env_kwargs": kwargs}
    return {**settings, **own, "eval_env": None, "eval_env_kwargs": {}, "env_backend": "gymnasium"}


def evaluation_env(config: BaseConfig, training: EnvSource) -> EnvSource:
    if not (config.eval_env or config.eval_env_kwargs):
        return training
    try:
        source = EnvSource.from_settings(in_evaluation(vars(config)), only_plays=True)
    except InputError as error:
        raise InputError(f"In the evaluation's env (--eval-env, --eval-env-kwargs): {error}") from None
    if not source.spaces.fits(training.spaces):
        raise InputError(
            f"The evaluation's env has {_summary(source.spaces)}, but training's has "
            f"{_summary(training.spaces)}. Check --eval-env and --eval-env-kwargs."
        )
    if training.transforms and training.transforms.is_shared:
        if not source.transforms:
            raise InputError("The evaluation's env lacks the transforms whose state training's env shares.")
        source.transforms = training.transforms
    return source


def open_to_play(
    checkpoint: Checkpoint, changes: Mapping[str, Any], device: str, trust_code: bool
) -> tuple[Agent, EnvSource, dict[str, Any]]:
    """A checkpoint's model, its evaluation env and its settings, with the `changes` that are not None."""
    given = check_all(RunConfig, {name: value for name, value in changes.items() if value is not None})
    settings = in_evaluation(from_stored(checkpoint["config"]))
    require_trust(settings, given, trust_code)
    settings = layered(settings, given)
    limit = given.get("max_episode_steps") or settings["eval_max_episode_steps"]
    source = EnvSource.from_settings(settings, only_plays=True).for_evaluation(limit)
    require_fit(source, checkpoint)
    restore_transforms(source, checkpoint)
    return stored_model(checkpoint, device, given, trust_code), source, settings


def require_fit(source: EnvSource, checkpoint: Checkpoint) -> None:
    theirs, ours = source.spaces, Spaces.from_description(checkpoint["model"]["spaces"])
    if not theirs.fits(ours, unread_keys(checkpoint["model"])):
        raise InputError(
            f"{source.name} has {_summary(theirs)}, but the run was trained on {_summary(ours)}. Check --env."
        )


def restore_transforms(source: EnvSource, checkpoint: Checkpoint) -> None:
    saved = checkpoint.get("tracked", {}).get(ENV_TRANSFORMS, {})
    if saved.get("tensors"):
        if not (source.transforms and source.transforms.is_shared):
            raise InputError(
                f"This run saved the state of its env's transforms ({', '.join(saved['tensors'])}). It needs "
                "an env that has them, and --collector torchrl."
            )
        source.transforms.load_state_dict(saved)


def _summary(spaces: Spaces) -> str:
    actions = "masked actions" if spaces.masked else "actions"
    return f"observations {spaces.observation_space} and {actions} {spaces.action_space}"


def stored_normalizers(checkpoint: Checkpoint) -> Normalizers:
    return checkpoint.get("tracked", {}).get(ENV_TRANSFORMS, {}).get("normalizers", {})


def stored_model(checkpoint: Checkpoint, device: str, given: Mapping[str, Any], trust_code: bool) -> Agent:
    code = {name: given[name] for name in ("network", "encoder") if given.get(name) is not None}
    model = rebuilt_agent(checkpoint["model"], code, trust_code)
    try:
        model.load_state_dict(checkpoint["model_state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"The run's weights do not fit this network: {' '.join(str(error).split())[:200]}"
        ) from None
    return model.to(pick_device(device)).eval()
