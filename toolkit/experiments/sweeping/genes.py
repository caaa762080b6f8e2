"""The settings that a population evolves: where they start, and how a copy changes them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.config.base import BaseConfig
from toolkit.config.fields import Setting, flag, settings_of
from toolkit.config.groups import EnvSettings
from toolkit.config.learning_groups import NetworkSettings
from toolkit.errors import InputError, notice, suggest
from toolkit.experiments.sweeping.ranges import Range, parse_range

_FIRST_SPREAD, _LEAST_CHANGE, _MOST_CHANGE = 3.0, 1.2, 2.5  # factors, up or down
_FROM_ZERO = Range(1e-4, 1e-2, True)
_ENTRY = re.compile(r"(?P<name>[\w-]+)(=(?P<range>[^\s,;]*))?")
_WHOLE = ("epochs", "minibatch")  # other whole numbers are sizes that a checkpoint fixes


@dataclass(frozen=True)
class Gene:
    setting: Setting
    start: Range | float

    def first(self, generator: np.random.Generator) -> float:
        if not isinstance(self.start, Range):
            return self._scaled(self.start, _FIRST_SPREAD ** generator.uniform(-1, 1))
        low, high, log = self.start
        share = generator.random()
        return self._legal(low * (high / low) ** share if log else low + share * (high - low))

    def changed(self, value: float, generator: np.random.Generator) -> float:
        factor = math.exp(
            generator.choice([-1, 1]) * generator.uniform(*np.log([_LEAST_CHANGE, _MOST_CHANGE]))
        )
        new = self._scaled(value, factor)
        return self._legal(value + math.copysign(1, factor - 1)) if new == value and self._is_whole else new

    @property
    def _is_whole(self) -> bool:
        return self.setting.name in _WHOLE

    def _scaled(self, value: float, factor: float) -> float:
        if self.setting.most == 1 and value > 0.5:  # such as a discount, where the distance from 1 matters
            return self._legal(1 - min(0.75, max(1 - value, 1e-4) * factor))
        return self._legal(value * factor)

    def _legal(self, value: float) -> float:
        least, most = self.setting.least, self.setting.most
        value = float(np.clip(value, -np.inf if least is None else least, np.inf if most is None else most))
        return round(value) if self._is_whole else float(f"{value:.6g}")


def named(evolve: Sequence[str] | Mapping[str, str | None]) -> dict[str, str | None]:
    """Each name with its starting range, if it has one. An entry is `NAME` or `NAME=RANGE`."""
    if isinstance(evolve, Mapping):
        pairs = list(evolve.items())
    else:
        pairs = []
        for entry in [evolve] if isinstance(evolve, str) else evolve:
            if not (match := _ENTRY.fullmatch(str(entry))):
                raise InputError(
                    f"--evolve takes NAME or NAME=LOW:HIGH, with spaces only between entries and a point as "
                    f"the decimal mark, not {entry!r}."
                )
            pairs.append((match["name"], match["range"]))
    found = {name.lower().replace("-", "_"): start for name, start in pairs}
    if not found or len(found) < len(pairs):
        raise InputError("--evolve takes the settings to change, each once, such as lr entropy=1e-4:0.1:log.")
    return found


def genes_of(starts: Mapping[str, str | None], config: BaseConfig) -> dict[str, Gene]:
    fixed = {*settings_of(NetworkSettings), *settings_of(EnvSettings), "stop_at"}
    able = {
        name: own
        for name, own in settings_of(type(config)).items()
        if own.role == "learning"
        and name not in fixed
        and (own.type in (float, float | None) or name in _WHOLE)
    }
    genes = {}
    for name, text in starts.items():
        if name not in able:
            raise InputError(
                f"--evolve: {config.recipe} has no setting {name} that can change in mid-run."
                f"{suggest(name, able)} These can: {', '.join(able)}."
            )
        start = getattr(config, name) if text is None else parse_range(text)
        if text is not None and start is None:
            raise InputError(
                f"--evolve {name} takes LOW:HIGH, or LOW:HIGH:log with LOW above 0, not {text!r}."
            )
        if start is None:
            raise InputError(f"{flag(name)} is not set. Give it, or a range: --evolve {name}=LOW:HIGH.")
        if start == 0:
            notice(f"{flag(name)} is 0, which no factor changes, so members start from 0.0001 to 0.01.")
            start = _FROM_ZERO
        for end in start[:2] if isinstance(start, Range) else ():
            able[name].check(end)
        genes[name] = Gene(able[name], start)
    return genes
