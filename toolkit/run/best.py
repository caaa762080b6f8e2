"""Which evaluation is the best so far: `--best-by`."""

from typing import Any

from toolkit.config.criteria import criterion
from toolkit.errors import notice, suggest, warn_once
from toolkit.run.state import Counters

SHORTER_NAMES = {"return_mean": "return", "length_mean": "length"}


class Best:
    def __init__(self, best_by: str, counters: Counters) -> None:
        (self._best_by, self._limits), self._counters = criterion(best_by), counters
        self._has_warned = False

    def take(self, scores: dict[str, Any]) -> bool:
        """Returns whether these scores are now the best."""
        figures = {SHORTER_NAMES.get(key, key): value for key, value in scores.items()}
        for name in (own.figure for own in self._limits if own.figure not in figures):
            warn_once(f"--best-by: the evaluation has no {name} to keep a limit. It has {', '.join(figures)}")
        self._counters.eval_keeps_limits = all(limit.is_kept(figures) for limit in self._limits)
        if not self._counters.eval_keeps_limits:
            return False
        figure = self._figure(scores)
        if is_best := self._is_best(figure, scores["return_mean"]):
            self._counters.best_return, self._counters.best_figure = scores["return_mean"], figure
        return is_best

    def take_estimate(self, estimate: float | None) -> bool:
        """The same for a run that has no env."""
        best = self._counters.best_figure
        if is_best := estimate is not None and (best is None or estimate >= best):
            self._counters.best_figure = estimate
        return is_best

    def _figure(self, scores: dict[str, Any]) -> float | None:
        """What `best_by` names, so that more is better. None leaves the choice to the return."""
        wanted = self._best_by
        if wanted == "return":
            return None
        direction, name = "max", wanted
        if wanted[:4].lower() in ("min:", "max:"):
            direction, _, name = wanted.partition(":")
        figures = {
            SHORTER_NAMES.get(key, key): value for key, value in scores.items() if isinstance(value, float)
        }
        known = {f"eval_{key}": value for key, value in figures.items()} | scores | figures
        if isinstance(found := known.get(name.strip()), float):
            return -found if direction.lower() == "min" else found
        if not self._has_warned:
            self._has_warned = True
            notice(
                f"warning: --best-by: the evaluation has no {name}.{suggest(name, figures)} It has "
                f"{', '.join(figures)}. Until it has, the return picks best.pt."
            )
        return None

    def _is_best(self, figure: float | None, mean_return: float) -> bool:
        counters = self._counters
        if figure is None and counters.best_figure is not None:
            return False
        if counters.best_return is None or (figure is not None and counters.best_figure is None):
            return True
        if self._best_by == "rating" and figure == counters.best_figure:
            return True  # the return against random moves would favour a policy that is easy to exploit
        return (figure or 0, mean_return) >= (counters.best_figure or 0, counters.best_return)


def keeps_limits(best_by: str, scores: dict[str, Any]) -> bool:
    figures = {SHORTER_NAMES.get(key, key): value for key, value in scores.items()}
    return all(limit.is_kept(figures) for limit in criterion(best_by).limits)
