"""Settings: one resolver for defaults, presets, TOML files, flags and Python keywords."""

from toolkit.config.base import Activation, Env, Optimizer, RunConfig
from toolkit.config.fields import setting

__all__ = ["Activation", "Env", "Optimizer", "RunConfig", "setting"]
