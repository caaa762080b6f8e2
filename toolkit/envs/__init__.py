"""Naming, batching and adapting environments."""

from toolkit.envs import tasks  # noqa: F401
from toolkit.envs.adapters.plain import PlainEnv
from toolkit.envs.source import EnvSource
from toolkit.envs.tasks.navigation import PicturePolicy, generate_scenes, scenes_from_plans, scenes_from_views
from toolkit.envs.torchrl_env import BatchedEnv

__all__ = [
    "BatchedEnv",
    "EnvSource",
    "PicturePolicy",
    "PlainEnv",
    "generate_scenes",
    "scenes_from_plans",
    "scenes_from_views",
]
