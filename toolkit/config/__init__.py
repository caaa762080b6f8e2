"""Settings: one resolver for defaults, presets, TOML files, flags and Python keywords."""

from toolkit.config.base import AgentConfig, RunConfig
from toolkit.config.fields import setting
from toolkit.config.groups import Activation, Env, Optimizer, OptimizerSettings

__all__ = ["Activation", "AgentConfig", "Env", "Optimizer", "OptimizerSettings", "RunConfig", "setting"]
