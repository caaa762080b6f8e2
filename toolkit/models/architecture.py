"""The settings that decide a network's shape. A checkpoint stores them, so loading needs no recipe."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Architecture:
    network: str | Callable[..., Any] = "towers"
    encoder: str | Callable[..., Any] | None = None
    critic_keys: tuple[str, ...] = ()
    scene_heads: bool = True
    hidden: tuple[int, ...] = (64, 64)
    activation: tuple[str, ...] = ("tanh",)
    core: str = "mlp"
    core_size: int = 64
    core_layers: int = 1
    head_hidden: tuple[int, ...] = ()
    critic: bool = True
    shared_std: bool = False
    squash_mean: bool = False
    log_std_scale: float = 1.0
    log_std: float = 0.0
    normalize: bool = False
    normalize_rewards: bool = True
    reward_clip: float | None = None
    reward_scale: float = 1.0

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        """Takes each field that `config` has, so a recipe offers only the ones that it needs."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: getattr(config, name) for name in names if hasattr(config, name)})
