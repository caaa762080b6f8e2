"""Everything that a checkpoint holds, gathered from and restored to the live objects."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchrl.data import ReplayBuffer
from torchrl.objectives import LossModule

from toolkit.collect.positions import Positions
from toolkit.config.base import BaseConfig, stored_settings
from toolkit.config.fields import flag, settings_of
from toolkit.config.older import upgraded
from toolkit.config.toml import is_same
from toolkit.config.user_code import defines_recipe
from toolkit.errors import InputError, notice
from toolkit.models import Agent
from toolkit.models.kinds import has_users_code
from toolkit.models.probe import Probe, probe
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.run.evolving import Numbers, evolve, numbers_in
from toolkit.run.metrics import Metrics
from toolkit.run.origin import Start, versions
from toolkit.run.same_policy import require_same_acts
from toolkit.run.targets import copy_to_targets
from toolkit.store.checkpoint import EVOLVED, Checkpoint
from toolkit.store.pages import Paged, Pages
from toolkit.store.storable import as_numpy, require_finite, storable


@dataclasses.dataclass
class Counters:
    frames: int = 0
    epochs: int = 0
    wall_s: float = 0.0
    best_return: float | None = None
    best_figure: float | None = None  # by `best_by`, with its sign changed where less is better
    eval_return: float | None = None
    eval_keeps_limits: bool = True
    # While a batch's evaluation is still owed, the frame count before that batch.
    owed_since: int | None = None
    evaluation_waits: bool = False  # for an episode to end


class RunState:
    model: Agent

    def __init__(self, config: BaseConfig) -> None:
        self._config = config
        self._clock_zero = time.perf_counter()
        self.earlier_seconds = 0.0  # before the last resume
        self.metrics = Metrics()
        self.positions: Positions = {}
        self.env_changes: dict[str, Any] = {}
        self.is_resumed = self.has_new_settings = False
        self.settings = stored_settings(config)
        self._recipe_file = config._script if config._script and defines_recipe(config._script) else None
        self.counters = Counters()
        self.tracked: dict[str, Any] = {}
        self.starts: list[Start] = []
        self.probe: Probe = {}
        self.columns: dict[str, Any] = {}  # of a table in --data
        self.random_play: dict[str, Any] | None = None
        self._stored: Checkpoint | None = None
        self._as_made: Numbers = {}  # of the tracked parts, before any were loaded

    def resume_from(self, checkpoint: Checkpoint) -> None:
        if checkpoint["recipe"] != self._config.recipe:
            raise InputError(
                f"This run was made by {checkpoint['recipe']}, not {self._config.recipe}. "
                "Resume it with that."
            )
        stored = upgraded(type(self._config), checkpoint["config"])
        for name, setting in settings_of(type(self._config)).items():
            before = stored.get(name, self.settings.get(name))
            if not setting.changeable and not is_same(before, self.settings[name]):
                raise InputError(
                    f"This run has {flag(name)} {before}, which cannot change to {self.settings[name]} on "
                    "resume. Leave it out, or start a new run in another --out."
                )
        if self.columns and checkpoint["columns"] not in ({}, self.columns):
            raise InputError(
                f"--data has {self.columns}, and this run was trained on {checkpoint['columns']}."
            )
        self.columns = self.columns or checkpoint["columns"]
        self.counters = Counters(
            **{field.name: checkpoint[field.name] for field in dataclasses.fields(Counters)}
        )
        self.earlier_seconds = self.counters.wall_s
        self.positions, self.is_resumed = as_numpy(checkpoint["positions"]), True
        self._stored, self.env_changes = checkpoint, as_numpy(checkpoint["env_changes"])
        self.has_new_settings = not all(is_same(stored.get(k, v), v) for k, v in self.settings.items())
        self.starts = list(checkpoint["starts"])
        self.random_play = None if self.has_new_settings else checkpoint["random_play"]

    def begin(self, start: Start) -> None:
        """A resume with the same code, from the same repository and packages, adds nothing."""
        last = self.starts[-1] if self.starts else {}
        if last and (edited := [own for own in versions(last).items() if own not in versions(start).items()]):
            roles = ", ".join(role for role, _ in edited)
            notice(f"warning: this run goes on with other code than it had, for its {roles}.")
        if any(start[key] != last.get(key, "") for key in ("code", "repository", "packages")):
            self.starts.append(start)

    def note_policy(self, model: Agent, folder: Path) -> None:
        """Before `track`. A resumed run must act as it did."""
        self.probe = probe(model) if has_users_code(model.describe()) else {}
        if self._stored is not None:
            require_same_acts(self._stored, self.probe, folder, resumes=True)

    def wall_s(self) -> float:
        return self.earlier_seconds + time.perf_counter() - self._clock_zero

    def track(
        self,
        parts: dict[str, Any],
        fetch: Callable[[str], Any] = lambda _: None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Take charge of `parts`, and load any checkpoint into them. `fetch` reads a replay's page."""
        for name, part in parts.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise InputError(f"To track {name}, it needs a state_dict and a load_state_dict method.")
            if isinstance(part, LossModule):
                getattr(part, "target_entropy", None)  # it becomes a buffer on first use, so use it now
        if "metrics" in parts:
            raise InputError("The name metrics is the run's own. Track yours under another.")
        parts = parts | {"metrics": self.metrics}
        # What cannot be saved is refused now, and not after training.
        made = {name: storable(part.state_dict(), name, copy=False) for name, part in parts.items()}
        self._as_made = numbers_in({name: own for name, own in made.items() if name != "model"})
        check()
        if self._stored is not None:
            self._load(parts, self._stored, fetch)
        # Only now, so that what was half loaded is never saved.
        self.tracked, self.model, self._stored = parts, parts["model"], None

    def _load(self, parts: dict[str, Any], stored: Checkpoint, fetch: Callable[[str], Any]) -> None:
        states = stored["tracked"] | {"model": stored["model_state_dict"]}
        states |= {"learner": stored["optimizer_state_dict"]} if stored["optimizer_state_dict"] else {}
        if EVOLVED in stored:
            evolve(states, stored["as_made"], self._as_made)
        for name, part in parts.items():
            try:
                if name in states and isinstance(part, Paged):
                    part.restore(states[name], fetch)
                elif name in states:
                    part.load_state_dict(states[name])
            except RuntimeError as error:
                cause = " ".join(str(error).split())[:200]
                raise InputError(
                    f"The run's {name} does not fit this one: {cause}. Check --network."
                ) from None
        copy_to_targets(part for name, part in parts.items() if name not in states)
        if missing := [name for name in parts if name not in states and name.isidentifier()]:
            notice(f"warning: the checkpoint has no {' or '.join(missing)}, so that starts afresh.")
        torch.set_rng_state(stored["generator"])
        if (device := parts["model"].device).type == "cuda":
            if stored["card_generator"] is None:  # the weights' seed would give the first noise again
                torch.cuda.manual_seed_all(
                    derive_seed(self._config.seed, Stream.WEIGHTS, self.counters.frames)
                )
            else:
                torch.cuda.set_rng_state(stored["card_generator"], device)

    def capture(self) -> Checkpoint:
        """A copy of the state, less the parts that are too `bulky` to copy often."""
        self.counters.wall_s = round(self.wall_s(), 3)
        parts = ((name, part) for name, part in self.tracked.items() if not _is_bulky(part))
        states = {name: storable(part.state_dict(), name, copy=True) for name, part in parts}
        require_finite([list(self.model.parameters()), states.get("learner")], may_be_infinite=False)
        require_finite(states, may_be_infinite=True)  # a bound may be
        device = self.model.device
        return dataclasses.asdict(self.counters) | {
            "recipe": self._config.recipe,
            "recipe_file": self._recipe_file,
            "config": self.settings,
            "pages": [],
            "model": self.model.describe(),
            "model_state_dict": states.pop("model"),
            "optimizer_state_dict": states.pop("learner", {}),
            "tracked": states,
            "as_made": self._as_made,
            "starts": self.starts,
            "probe": self.probe,
            "columns": self.columns,
            "random_play": self.random_play,
            "positions": storable(self.positions, "positions"),
            "env_changes": storable(self.env_changes, "set_env"),
            "generator": torch.get_rng_state(),
            "card_generator": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }

    def bulky_as_of_now(self) -> Callable[[Checkpoint, Pages], Checkpoint]:
        """A function that adds the parts which `capture` leaves out.

        A `Paged` part is added as it is now, even if it has changed since. Any other is added as it is then.
        """
        parts = {name: part for name, part in self.tracked.items() if _is_bulky(part)}
        snapshots = {name: part.snapshot() for name, part in parts.items() if isinstance(part, Paged)}

        def add(checkpoint: Checkpoint, files: Pages) -> Checkpoint:
            states, pages = {}, []
            for name, part in parts.items():
                state = snapshots[name](files) if name in snapshots else part.state_dict()
                states[name] = storable(state, name, copy=False)
                if name in snapshots:
                    pages += [page for *_, page in state.get("pages", ()) if isinstance(page, str)]
            return checkpoint | {"tracked": checkpoint["tracked"] | states, "pages": pages}

        return add


def _is_bulky(part: Any) -> bool:
    return isinstance(part, ReplayBuffer) or getattr(part, "bulky", False)
