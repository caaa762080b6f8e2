"""Everything that a checkpoint holds, gathered from and restored to the live objects."""

import dataclasses
from typing import Any

import torch

from toolkit.config import RunConfig
from toolkit.config.base import stored_settings
from toolkit.config.fields import flag, settings_of
from toolkit.errors import InputError
from toolkit.run.checkpoint import Checkpoint, snapshot


@dataclasses.dataclass
class Counters:
    frames: int = 0
    epochs: int = 0
    wall_s: float = 0.0
    best_return: float | None = None


class RunState:
    def __init__(self, config: RunConfig, recipe: str) -> None:
        self._config, self._recipe = config, recipe
        self.settings = stored_settings(config)
        self.counters = Counters()
        self.tracked: dict[str, Any] = {}
        self._stored: Checkpoint | None = None

    def resume_from(self, checkpoint: Checkpoint) -> None:
        if checkpoint["recipe"] != self._recipe:
            raise InputError(
                f"This run was made by {checkpoint['recipe']}, not {self._recipe}. Resume it with that."
            )
        for name, setting in settings_of(type(self._config)).items():
            before = checkpoint["config"].get(name, self.settings.get(name))
            if not setting.changeable and before != self.settings[name]:
                raise InputError(
                    f"This run has {flag(name)} {before}, which cannot change to {self.settings[name]} on "
                    "resume. Leave it out, or start a new run in another --out."
                )
        self.counters = Counters(
            **{field.name: checkpoint[field.name] for field in dataclasses.fields(Counters)}
        )
        self._stored = checkpoint

    def restore(self) -> None:
        """Load the checkpoint, if there is one, into the tracked objects."""
        stored, self._stored = self._stored, None
        if stored is None:
            return
        states = stored["tracked"] | {
            "model": stored["model_state_dict"],
            "learner": stored["optimizer_state_dict"],
        }
        for name, part in self.tracked.items():
            if name in states:
                part.load_state_dict(states[name])
        if stored["generator"] is not None:
            torch.set_rng_state(stored["generator"])

    def capture(self) -> Checkpoint:
        states = snapshot({name: part.state_dict() for name, part in self.tracked.items()})
        return dataclasses.asdict(self.counters) | {
            "recipe": self._recipe,
            "config": self.settings,
            "model": self.tracked["model"].describe(),
            "model_state_dict": states.pop("model"),
            "optimizer_state_dict": states.pop("learner"),
            "tracked": states,
            "generator": torch.get_rng_state(),
        }
