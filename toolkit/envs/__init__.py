"""Naming, batching and adapting environments."""

from toolkit.envs import tasks  # noqa: F401
from toolkit.envs.source import EnvSource
from toolkit.envs.torchrl_env import BatchedEnv

__all__ = ["BatchedEnv", "EnvSource"]
