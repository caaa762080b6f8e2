"""A run's evaluations: by playing episodes or games, or with no env from held-out episodes of its log."""

from typing import Any

from tensordict import TensorDict

from toolkit.config.base import BaseConfig
from toolkit.envs import EnvSource
from toolkit.envs.source import NO_ENV
from toolkit.logs.fitted_q import can_be_estimated, estimate
from toolkit.models import Players
from toolkit.run.best import SHORTER_NAMES, Best
from toolkit.run.evaluation import may_play_randomly, play_episodes, random_play
from toolkit.run.ladder import LADDER, Ladder, random_games
from toolkit.run.state import RunState
from toolkit.store.folder import RunFolder


class Judge:
    def __init__(
        self,
        config: BaseConfig,
        folder: RunFolder,
        state: RunState,
        env: EnvSource,
        held_out: TensorDict | None,
    ) -> None:
        self._config, self._folder, self._state, self._held_out = config, folder, state, held_out
        self._env = env.for_evaluation(config.eval_max_episode_steps)
        if (best := folder.best_scores()) != (None, None):  # it may be newer than the checkpoint
            state.counters.best_return, state.counters.best_figure = best
        self._best = Best(config.best_by, state.counters)
        self._owes_random_play = state.random_play is None and may_play_randomly(config, env)

    def scores(self) -> dict[str, Any]:
        """A signal may cut this short."""
        config, state = self._config, self._state
        if self._env.name == NO_ENV:
            if self._held_out is None or not len(self._held_out) or not can_be_estimated(state.model):
                return {}
            return estimate(state.model, self._held_out, config.gamma, config.eval_sample, config.seed)
        if isinstance(state.model, Players):
            return self._rate(state.model, state.tracked[LADDER])
        playing = (config.eval_episodes, config.seed, config.eval_sample)
        scores = play_episodes(state.model, self._env, *playing, self._folder.paths, config.env_timeout)
        if self._owes_random_play:
            state.random_play, self._owes_random_play = random_play(config, self._env), False
        return scores

    def _rate(self, players: Players, ladder: Ladder) -> dict[str, Any]:
        config, state = self._config, self._state
        playing = (self._env, config.eval_episodes, config.seed)
        if self._owes_random_play:
            state.random_play, self._owes_random_play = random_games(*playing, config.env_timeout), False
        samples = config.eval_sample or players.samples
        return ladder.scores(players, state.counters.frames, *playing, samples, config.env_timeout)

    def take(self, scores: dict[str, Any]) -> bool:
        """Logs them, and returns whether they are the best so far."""
        state = self._state
        if "return_mean" not in scores:
            names = [name for name in ("estimate", "logged", "untried") if scores.get(name) is not None]
            state.metrics.add({f"eval_{name}": scores[name] for name in names})
            return self._best.take_estimate(scores.get("estimate"))
        if isinstance(state.model, Players):
            state.tracked[LADDER].add(state.model, state.counters.frames, scores)
        # Names with a slash break a figure down by task, and are left to the summary.
        names = [name for name in scores if name not in ("returns", "episodes") and "/" not in name]
        state.metrics.add({f"eval_{SHORTER_NAMES.get(name, name)}": scores[name] for name in names})
        state.counters.eval_return = scores["return_mean"]
        return self._best.take(scores)
