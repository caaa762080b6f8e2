"""The settings of recipes that learn from a replay memory."""

from dataclasses import dataclass

from toolkit.config import AgentConfig, setting
from toolkit.config.groups import CollectorName
from toolkit.errors import InputError, notice


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig):
    """An `AgentConfig` for a recipe with a replay memory."""

    _title = "Replay"

    collector: CollectorName = "inline"
    envs: int = 1
    steps: int = 16
    log_every: int = 1_000
    eval_every: int = 10_000
    replay_size: int = setting(1_000_000, "Frames that the replay memory holds.", least=1)
    replay_ratio: float = setting(
        256.0, "Frames trained on for each frame collected.", above=0, most=1_000_000
    )
    minibatch: int = setting(256, "Frames in one update.", least=1)
    warm_up: int = setting(1_000, "Frames of random actions before the first update.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warm_up >= self.frames:
            notice(f"warning: --warm-up {self.warm_up} takes all of --frames, so nothing will be trained.")
        if self.replay_size < self.envs * self.steps:
            raise InputError(f"--replay-size must hold a batch: {self.envs * self.steps:,} frames or more.")
