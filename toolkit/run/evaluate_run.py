"""`toolkit.evaluate`: scoring a stored run."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from toolkit.config.fields import Setting
from toolkit.config.toml import from_stored
from toolkit.errors import InputError
from toolkit.logs.fitted_q import estimate
from toolkit.logs.log import read_log
from toolkit.logs.tables import is_table
from toolkit.models import Players
from toolkit.parallel.isolation import process_kept
from toolkit.run.evaluation import play_episodes
from toolkit.run.ladder import LADDER, Ladder
from toolkit.run.loading import Code, open_to_play, stored_model, with_own_code
from toolkit.run.recorded_steps import Recording
from toolkit.run.threads import torch_threads
from toolkit.store.folder import open_checkpoint


def evaluate(
    run: str | Path,
    *,
    episodes: int | None = None,
    seed: int = 0,
    sample: bool | None = None,
    checkpoint: Literal["last", "best"] = "last",
    env: str | Callable[..., Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    reset_kwargs: Mapping[str, Any] | None = None,
    scenes: str | Path | None = None,
    targets: Sequence[str] | None = None,
    wrappers: Sequence[Code] | None = None,
    network: Code | None = None,
    encoder: Code | None = None,
    device: str = "cpu",
    trust_code: bool = False,
    info_sum: Sequence[str] | None = None,
    record: str | Path | None = None,
    data: str | Path | None = None,
    columns: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Play a stored policy, greedily unless `sample`, in the run's evaluation env or the one given.

    `run` may also be a `Result`. Returns `episodes`, `return_mean`, `return_std`, `length_mean`, `returns`,
    and the mean of each of the episodes' figures. `record` is an .npz file for the steps, as a log.

    There are 10 `episodes` by default. A game's policy plays as many as in its run, from every seat, and
    gets a `rating`. It samples by default if information is hidden.

    With a log as `data`, nothing is played. It returns the `estimate` of the discounted return, with
    `estimate_low` and `estimate_high`, beside the `logged` one and the `untried` share of the policy's
    actions. Where the log cannot support an estimate, that is None, and `why_not` says why.
    """
    episodes = Setting("episodes", int | None, None, least=1, most=1_000_000).check(episodes)
    changes: dict[str, Any] = {
        "env": env,
        "env_kwargs": env_kwargs,
        "max_episode_steps": max_episode_steps,
        "seed": seed,
    }
    changes |= {"reset_kwargs": reset_kwargs, "scenes": scenes, "targets": targets}
    changes |= {"wrappers": wrappers, "network": network, "encoder": encoder, "info_sum": info_sum}
    changes, trust_code = with_own_code(run, changes, trust_code)
    stored = open_checkpoint(run, checkpoint)
    if data is not None:
        if record or env:
            raise InputError("--data judges the policy from a log alone. Leave out --env and --record.")
        model, settings = (
            stored_model(stored, run, device, changes, trust_code),
            from_stored(stored["config"]),
        )
        chosen = stored["columns"] | dict(columns or {}) if is_table(str(data)) else columns or {}
        with torch_threads(1):
            return estimate(
                model, read_log(str(data), chosen, model.spaces), settings["gamma"], bool(sample), seed
            )
    model, source, settings = open_to_play(stored, run, changes, device, trust_code)
    sample = model.samples if sample is None else sample
    if record and isinstance(model, Players):
        raise InputError("--record writes one agent's steps, and this run plays a game. Leave it out.")
    recording = Recording(record, source.spaces) if record else None
    with process_kept(), torch_threads(settings["threads"] or 1):
        if isinstance(model, Players):
            (ladder := Ladder()).load_state_dict(stored["tracked"][LADDER])
            games = (episodes or settings["eval_episodes"], settings["seed"], sample)
            return ladder.scores(model, stored["frames"], source, *games, settings["env_timeout"])
        playing = (episodes or 10, settings["seed"], sample, None, settings["env_timeout"])
        scores = play_episodes(model, source, *playing, recording)
    if recording:
        recording.write()
    return scores
