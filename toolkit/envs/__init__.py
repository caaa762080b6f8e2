"""Naming, batching and adapting environments."""

from toolkit.envs import tasks  # noqa: F401
from toolkit.envs.plain import PlainEnv
from toolkit.envs.source import EnvSource
from toolkit.envs.tasks.rooms import generate_scenes
from toolkit.envs.torchrl_env import BatchedEnv

__all__ = ["BatchedEnv", "EnvSource", "PlainEnv", "generate_scenes"]
