"""What a recipe's `train` returns."""

import base64
import functools
import html
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from toolkit.config.base import BaseConfig
from toolkit.config.criteria import criterion
from toolkit.errors import printable
from toolkit.models import Policy
from toolkit.run.best import SHORTER_NAMES
from toolkit.run.loading import in_evaluation, load_policy

_USUAL = ("episodes", "returns", "return_mean", "return_std", "length_mean")


@dataclass(frozen=True)
class Result:
    """How a run ended: `finished` at its budget, `solved` at its `stop_at`, or `stopped` early.

    It may be given wherever a run folder may. A notebook shows it with its curves. `finding` is the first
    thing that `diagnose` finds, if there is one. If `--best-by` has `limits`, `kept_limits` says whether
    any evaluation kept them.
    """

    path: Path
    status: str
    frames: int
    wall_s: float
    evaluation: dict[str, Any]
    finding: str | None = None
    limits: tuple[str, ...] = ()
    kept_limits: bool | None = None

    @functools.cached_property
    def policy(self) -> Policy:
        """The trained policy, on the CPU."""
        return load_policy(self)  # type: ignore[arg-type]

    def __str__(self) -> str:
        score = score_text(self.evaluation)
        played = self.evaluation if "return_mean" in self.evaluation else {}
        own = [f"{k} {v:.4g}" for k, v in played.items() if k not in _USUAL and "/" not in k]
        ending = f"{self.status.capitalize()} at {self.frames:,} frames in {self.wall_s:.0f} s"
        figures = [f"Figures: {', '.join(own)}"] if own else []
        found = [*self._about_limits(), *[f"Finding: {self.finding}"] * bool(self.finding)]
        return "\n".join(map(printable, [ending, f"Score: {score}", *figures, *found, f"Run: {self.path}"]))

    def __fspath__(self) -> str:
        return str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _repr_html_(self) -> str:
        text, curves = f"<pre>{html.escape(str(self))}</pre>", self.path / "curves.png"
        if not curves.is_file():
            return text
        picture = base64.b64encode(curves.read_bytes()).decode()
        return (
            f'{text}<img alt="Learning curves" style="max-width: 100%" src="data:image/png;base64,{picture}">'
        )

    def _about_limits(self) -> list[str]:
        if self.kept_limits is False:
            return [f"No evaluation kept {' and '.join(self.limits)}, so there is no best.pt."]
        figures = {SHORTER_NAMES.get(name, name): own for name, own in self.evaluation.items()}
        broken = [str(own) for own in criterion(",".join(self.limits)).limits if not own.is_kept(figures)]
        return [f"The last policy breaks {' and '.join(broken)}. best.pt kept the limits."] * bool(broken)

    def _remember(self, config: BaseConfig, code: Mapping[str, Any]) -> None:
        """The caller's own objects, so that it need not give them again."""
        settings = in_evaluation(vars(config))
        given = {name: settings[name] for name in ("env", "env_kwargs", "reset_kwargs", "wrappers")}
        vars(self)["_given"] = given | {name: own for name, own in code.items() if callable(own)}


def score_text(scores: Mapping[str, Any]) -> str:
    """In significant digits, because returns may be in any units."""
    if not scores:
        return "none, as there is no env"
    if "return_mean" not in scores:
        logged = "The log earned {logged:.4g}, at a discount of {gamma:g}".format(**scores)
        if scores["estimate"] is None:
            return f"no estimate, because {scores['why_not']}. {logged}"
        found = "estimated at {estimate:.4g} ({estimate_low:.4g} to {estimate_high:.4g})".format(**scores)
        return f"{found}. {logged}, and has hardly tried {scores['untried']:.0%} of the policy's actions"
    return "{return_mean:.5g} ± {return_std:.5g} over {episodes} episodes".format(**scores)
