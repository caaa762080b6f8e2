"""When a run ends, and as what."""

import time

from toolkit.config.base import BaseConfig
from toolkit.config.criteria import criterion
from toolkit.errors import notice
from toolkit.run.metrics import Metrics
from toolkit.run.state import RunState


class Stopping:
    def __init__(self, config: BaseConfig) -> None:
        self._config, self.goal, self.is_asked = config, config.stop_at, False
        self.has_fixed_start = False  # of the running return, which one episode then moves only a little
        self._began = time.monotonic()
        self._last_look: float | None = None
        self._is_out_of_time = False

    def set_goal(self, stop_at: float | None, first_return: float | None, metrics: Metrics) -> None:
        """A recipe's own `stop_at` counts if the config names none."""
        if self.goal is None:
            self.goal = stop_at
        # A start that is past the goal would end the run as solved before it had played.
        self.has_fixed_start = first_return is not None and (self.goal is None or first_return < self.goal)
        if metrics.running_return is None and self.has_fixed_start:
            metrics.running_return = first_return

    def watch_the_clock(self) -> None:
        """Call after each batch. It stops if one more like the last would pass the time limit."""
        now, limit = time.monotonic(), self._config.time_limit
        batch, self._last_look = now - (self._last_look or now), now
        if limit is not None and not self.is_asked and now + batch - self._began >= limit:
            notice(f"The time limit of {limit:g} s has come. The run can be resumed.")
            self.is_asked = self._is_out_of_time = True

    def time_budget(self, state: RunState) -> float | None:
        """If the time limit stopped it, the seconds that it has been allowed in all."""
        if not (self._config.time_limit and self._is_out_of_time and self.status(state) == "stopped"):
            return None
        return state.earlier_seconds + self._config.time_limit

    def status(self, state: RunState) -> str | None:
        """None while the run goes on."""
        if self._is_solved(state):
            return "solved"
        if state.counters.frames >= self._config.frames:
            return "finished"
        return "stopped" if self.is_asked else None

    def _is_solved(self, state: RunState) -> bool:
        rule, metrics = self._config.stop_on, state.metrics
        running = metrics.running_return if metrics.has_enough_episodes or self.has_fixed_start else None
        returns = {"recent": metrics.steady_return, "running": running}
        reached = returns.get(rule, state.counters.eval_return)
        if self.goal is None or reached is None:
            return False
        if not (reached > self.goal if rule == "running" else reached >= self.goal):
            return False
        if rule == "eval":
            return state.counters.eval_keeps_limits
        return all(
            limit.is_kept(metrics.recent_figures()) for limit in criterion(self._config.best_by).limits
        )
