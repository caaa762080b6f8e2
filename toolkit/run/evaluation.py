"""Playing a fixed set of episodes, on seeds that training never uses."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.envs import EnvSource
from toolkit.envs.batch import EnvBatch, Episode
from toolkit.errors import notice
from toolkit.files import replacing
from toolkit.models import Agent
from toolkit.models.agent import Actor
from toolkit.parallel.isolation import env_code, generators_kept
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.parallel.watchdog import beat
from toolkit.run.recorded_steps import Recording

STEP_LIMIT = 30_000
_ENVS_AT_ONCE = 16


def play_episodes(
    model: Agent,
    source: EnvSource,
    count: int,
    seed: int,
    sample: bool,
    picture: Path | None = None,
    timeout: float = math.inf,
    recording: Recording | None = None,
) -> dict[str, Any]:
    """Every episode has its own seed and is played to its end, so short ones are not favoured.

    An env with a `draw_episodes` method draws them to `picture`.
    """
    seeds = [derive_seed(seed, Stream.EVALUATION, index) for index in range(count)]
    generator = np.random.default_rng(derive_seed(seed, Stream.EVALUATION_ACTIONS)) if sample else None
    limit = source.step_limit or STEP_LIMIT
    episodes: list[Episode] = []
    first = seeds[: 1 if source.is_exclusive else _ENVS_AT_ONCE]
    # An env that seeds the global generators would otherwise make training repeat itself afterwards.
    with (
        generators_kept(model.device),
        env_code("An evaluation env", timeout),
        closing(EnvBatch(source, first)) as envs,
    ):
        for start in range(0, count, envs.size):
            group = seeds[start : start + envs.size]
            if start:
                envs.reset(dict(enumerate(group)))
            episodes += _play_one_each(model.acting(envs.size), envs, len(group), limit, generator, recording)
        if picture and (draw := getattr(envs.unwrapped()[0], "draw_episodes", None)):
            with replacing(picture) as file:
                draw(envs.unwrapped(), file)
    return _summarize(episodes)


def _play_one_each(
    actor: Actor,
    envs: EnvBatch,
    count: int,
    limit: int,
    generator: np.random.Generator | None,
    recording: Recording | None,
) -> list[Episode]:
    playing = list(range(count))
    episodes: dict[int, Episode] = {}
    for _ in range(limit):
        noise = None if generator is None else actor.draw([generator], envs.size)[:, 0]
        seen, actions = envs.observations, actor.act(envs.observations, noise, envs.is_init)["action"]
        step = envs.step(actions, playing, reset=False)
        if recording:
            recording.add(playing, seen, actions, step)
        beat()
        ended = np.flatnonzero(step.terminated | step.truncated).tolist()
        episodes.update(zip(ended, envs.take_episodes(), strict=True))
        playing = [row for row in playing if row not in episodes]
        if not playing:
            break
    else:
        notice(
            f"warning: {len(playing)} evaluation episodes were cut at {limit:,} steps (--max-episode-steps)."
        )
        episodes.update({row: envs.episode(row, {}) for row in playing})
    if recording:
        recording.end_episodes()
    return [episodes[row] for row in range(count)]


def _summarize(episodes: list[Episode]) -> dict[str, Any]:
    returns = [episode["return"] for episode in episodes]
    names = sorted({name for episode in episodes for name in episode} - {"return"})
    means = {name: float(np.mean([e[name] for e in episodes if name in e])) for name in names}
    summary = {
        "episodes": len(episodes),
        "return_mean": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "length_mean": means.pop("length"),
        "returns": returns,
    }
    return summary | {name: mean for name, mean in means.items() if name not in summary and np.isfinite(mean)}
