"""Opening a stored run's policy and env. Nothing here writes to it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from toolkit.config import RunConfig
from toolkit.config.base import BaseConfig, require_trust
from toolkit.config.fields import check_all
from toolkit.config.toml import from_stored, layered
from toolkit.envs import EnvSource
from toolkit.errors import InputError
from toolkit.models import Agent, Players, Policy, Team
from toolkit.models.deployed import Normalizers
from toolkit.models.games.seat_policy import SeatPolicy
from toolkit.models.kinds import rebuilt_agent, unread_keys
from toolkit.models.probe import probe
from toolkit.models.teams.team_policy import TeamPolicy
from toolkit.run.hardware import pick_device
from toolkit.run.same_policy import require_same_acts, stored_maker, warn_of_edits
from toolkit.spaces import Spaces
from toolkit.store.checkpoint import ENV_TRANSFORMS, Checkpoint
from toolkit.store.folder import open_checkpoint

Code = str | Callable[..., Any]


def load_policy(
    run: str | Path,
    *,
    checkpoint: Literal["last", "best"] = "last",
    device: str = "cpu",
    seed: int | None = None,
    network: Code | None = None,
    encoder: Code | None = None,
    trust_code: bool = False,
    seat: str | int | None = None,
) -> Policy:
    """The policy in a run folder or a checkpoint file. It needs no env. `seed` seeds its sampling.

    A run with your own `network` or `encoder` needs that given again, or `trust_code` to import it by name.
    For a `TensorDictAgent`, `network` is the function that makes its policy. A team's policy takes and gives
    dicts by agent. A game's takes what the player to move sees, and samples by default if information is
    hidden. `seat` picks that seat's own.
    """
    given, trust_code = with_own_code(run, {"network": network, "encoder": encoder}, trust_code)
    stored = open_checkpoint(run, checkpoint)
    model = stored_model(stored, run, device, given, trust_code)
    if isinstance(model, Players):
        return SeatPolicy(model, seed, seat)
    require_no_seat(seat)
    policy = TeamPolicy(model, seed) if isinstance(model, Team) else Policy(model, seed)
    policy._normalizers = stored_normalizers(stored)
    return policy


def require_no_seat(seat: Any) -> None:
    if seat is not None:
        raise InputError("Only a turn-based game has seats. Leave the seat out.")


def with_own_code(run: Any, given: dict[str, Any], trust_code: bool) -> tuple[dict[str, Any], bool]:
    """A `Result` has the Python objects that its run was made with, which the folder cannot hold."""
    if (own := getattr(run, "_given", None)) is None:
        return given, trust_code
    named = {name: value for name, value in given.items() if value is not None}
    return layered({name: value for name, value in own.items() if name in given and value}, named), True


def in_evaluation(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with those of the evaluation's env in place of training's."""
    kwargs = settings["env_kwargs"] | settings["eval_env_kwargs"]
    own = {"env": settings["eval_env"] or settings["env"], "env_kwargs": kwargs}
    return {**settings, **own, "eval_env": None, "eval_env_kwargs": {}}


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
    checkpoint: Checkpoint, run: str | Path, changes: Mapping[str, Any], device: str, trust_code: bool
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
    return stored_model(checkpoint, run, device, given, trust_code), source, settings


def require_fit(source: EnvSource, checkpoint: Checkpoint) -> None:
    theirs, ours = source.spaces, Spaces.from_description(checkpoint["model"]["spaces"])
    if not theirs.fits(ours, unread_keys(checkpoint["model"])):
        raise InputError(
            f"{source.name} has {_summary(theirs)}, but the run was trained on {_summary(ours)}. Check --env."
        )


def restore_transforms(source: EnvSource, checkpoint: Checkpoint) -> None:
    saved = checkpoint["tracked"].get(ENV_TRANSFORMS, {})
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
    return checkpoint["tracked"].get(ENV_TRANSFORMS, {}).get("normalizers", {})


def stored_model(
    checkpoint: Checkpoint, run: str | Path, device: str, given: Mapping[str, Any], trust_code: bool
) -> Agent:
    code = {name: given[name] for name in ("network", "encoder") if given.get(name) is not None}
    if trust_code and "network" not in code and (maker := stored_maker(checkpoint, run)):
        code["network"] = maker
    model = rebuilt_agent(checkpoint["model"], code, trust_code)
    try:
        model.load_state_dict(checkpoint["model_state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"The run's weights do not fit this network: {' '.join(str(error).split())[:200]}"
        ) from None
    if checkpoint["probe"]:
        require_same_acts(checkpoint, probe(model), run)
    warn_of_edits(checkpoint, code)
    return model.to(pick_device(device)).eval()
