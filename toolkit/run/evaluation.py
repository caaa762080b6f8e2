"""Playing a fixed set of episodes, on seeds that training never uses."""

import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.config.base import BaseConfig
from toolkit.envs import EnvSource
from toolkit.envs.batch import EnvBatch, Episode
from toolkit.errors import notice
from toolkit.files import replacing
from toolkit.models import Agent
from toolkit.models.distribution import uniform_actions
from toolkit.parallel.isolation import env_code, generators_kept
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.parallel.watchdog import beat
from toolkit.run.recorded_steps import Recording
from toolkit.spaces import MASK

STEP_LIMIT = 30_000
_ENVS_AT_ONCE, _MOST_RANDOM_EPISODES = 16, 100
_Choose = Callable[[EnvBatch], np.ndarray]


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
    generator = np.random.default_rng(derive_seed(seed, Stream.EVALUATION_ACTIONS)) if sample else None

    def policy(size: int) -> _Choose:
        actor = model.acting(size)

        def choose(envs: EnvBatch) -> np.ndarray:
            return actor.play(envs.observations, generator, envs.is_init)

        return choose

    with generators_kept(model.device):
        episodes, cut = _play(policy, source, count, seed, timeout, picture, recording)
    if cut:
        limit = source.step_limit or STEP_LIMIT
        notice(f"warning: {cut} evaluation episodes were cut at {limit:,} steps (--max-episode-steps).")
    return summarize(episodes)


def may_play_randomly(config: BaseConfig, source: EnvSource) -> bool:
    """Not in what may be a real machine, unless the run's own warm-up does so there."""
    if source.is_stock:
        return True
    warms_up = bool(getattr(config, "random_frames", 0))
    return not (config.eval_env or config.eval_env_kwargs) and (warms_up or not source.is_exclusive)


def random_play(config: BaseConfig, source: EnvSource) -> dict[str, Any] | None:
    """The score of uniformly random legal actions on the evaluation's episodes, if the env bears them."""
    generator = np.random.default_rng(derive_seed(config.seed, Stream.EVALUATION_ACTIONS))

    def choose(envs: EnvBatch) -> np.ndarray:
        return uniform_actions(source.spaces, generator, envs.size, envs.observations.get(MASK))

    count = min(config.eval_episodes, _MOST_RANDOM_EPISODES)
    try:
        with generators_kept():
            episodes, _ = _play(lambda _: choose, source, count, config.seed, config.env_timeout)
    except Exception as error:
        notice(f"warning: the env failed under random actions, so they have no score: {error!r}")
        return None
    return as_baseline(summarize(episodes))


def as_baseline(scores: dict[str, Any]) -> dict[str, Any]:
    kept = {name: scores[name] for name in ("episodes", "return_mean", "return_std", "length_mean")}
    return kept | {"return_most": max(scores["returns"])}


def _play(
    policy: Callable[[int], _Choose],
    source: EnvSource,
    count: int,
    seed: int,
    timeout: float,
    picture: Path | None = None,
    recording: Recording | None = None,
) -> tuple[list[Episode], int]:
    """The episodes, and how many of them were cut. Keep the generators, which an env may seed."""
    seeds = [derive_seed(seed, Stream.EVALUATION, index) for index in range(count)]
    episodes: list[Episode] = []
    cut, first = 0, seeds[: 1 if source.is_exclusive else _ENVS_AT_ONCE]
    with env_code("An evaluation env", timeout), closing(EnvBatch(source, first)) as envs:
        for start in range(0, count, envs.size):
            group = seeds[start : start + envs.size]
            if start:
                envs.reset(dict(enumerate(group)))
            ended = _play_one_each(policy(envs.size), envs, len(group), source.step_limit, recording)
            episodes += [ended.get(row) or envs.episode(row, {}) for row in range(len(group))]
            cut += len(group) - len(ended)
        if picture and (draw := getattr(envs.unwrapped()[0], "draw_episodes", None)):
            with replacing(picture) as file:
                draw(envs.unwrapped(), file)
    return episodes, cut


def _play_one_each(
    choose: _Choose, envs: EnvBatch, count: int, limit: int | None, recording: Recording | None
) -> dict[int, Episode]:
    """The episodes that ended, by their row."""
    playing = list(range(count))
    episodes: dict[int, Episode] = {}
    for _ in range(limit or STEP_LIMIT):
        seen, actions = envs.observations, choose(envs)
        step = envs.step(actions, playing, reset=False)
        if recording:
            recording.add(playing, seen, actions, step)
        beat()
        ended = np.flatnonzero(step.terminated | step.truncated).tolist()
        episodes.update(zip(ended, envs.take_episodes(), strict=True))
        playing = [row for row in playing if row not in episodes]
        if not playing:
            break
    if recording:
        recording.end_episodes()
    return episodes


def summarize(episodes: list[Episode]) -> dict[str, Any]:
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
