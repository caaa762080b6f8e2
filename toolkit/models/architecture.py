"""The settings that decide a network's shape. A checkpoint stores them, so loading needs no recipe."""

import dataclasses
from typing import Any

from toolkit.config.groups import NetworkSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(NetworkSettings):
    critic: bool = True

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        """Takes each field that `config` has, so a recipe offers only the ones that it needs."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: getattr(config, name) for name in names if hasattr(config, name)})
