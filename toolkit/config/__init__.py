"""Settings: one resolver for defaults, presets, TOML files, flags and Python keywords."""

from toolkit.config.bases import AgentConfig, QLearningConfig, RunConfig
from toolkit.config.budget import share_of_frames
from toolkit.config.fields import setting
from toolkit.config.groups import CostSettings, Env, RankSettings
from toolkit.config.learning_groups import (
    Activation,
    CriticSettings,
    DataSettings,
    NormalizerSettings,
    Optimizer,
    OptimizerSettings,
    PPOSettings,
    SequenceSettings,
)

__all__ = [
    "Activation",
    "AgentConfig",
    "CostSettings",
    "CriticSettings",
    "DataSettings",
    "Env",
    "NormalizerSettings",
    "Optimizer",
    "OptimizerSettings",
    "PPOSettings",
    "QLearningConfig",
    "RankSettings",
    "RunConfig",
    "SequenceSettings",
    "setting",
    "share_of_frames",
]
