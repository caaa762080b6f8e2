"""The settings of recipes that learn from a replay memory."""

from dataclasses import dataclass
from typing import Literal

from toolkit.config import AgentConfig, setting
from toolkit.config.groups import CollectorName
from toolkit.errors import InputError, notice


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig):
    """An `AgentConfig` for a recipe with a `Replay`."""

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
    warm_up: int = setting(1_000, "Frames before the first update.", least=0)
    random_start: bool = setting(
        True, "Turn off to have the policy itself play the warm-up, as it does with --init-from."
    )
    n_step: int = setting(1, "Steps of reward in a target, before a critic's estimate.", least=1, most=1_000)
    priority: float = setting(0.0, "Draw frames by their error to this power; 0 is uniform.", least=0, most=1)
    hindsight: float = setting(
        0.0, "For a goal env: the share of samples that aim at a goal which was reached.", least=0, most=1
    )
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "Of the inputs to wide layers' products, in a compiled update on a CPU; auto is the faster.",
        changeable=True,
        role="handling",
        ignored=lambda config, run: (
            (config.compile == "off" or run.device.type != "cpu") and "it is for a compiled update on a CPU"
        ),
    )
    normalize: bool = setting(False, "Standardise vector observations, as the run goes.")
    replay_dir: str | None = setting(
        None, "Keep the replay memory on disk, in this folder.", changeable=True, role="incidental"
    )

    @property
    def random_frames(self) -> int:
        """For `make_collector`."""
        return self.warm_up if self.random_start and not self.init_from else 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warm_up >= self.frames:
            notice(f"warning: --warm-up {self.warm_up} takes all of --frames, so nothing will be trained.")
        if self.replay_size < (least := self.envs * self.steps * (1 + self.frame_stack)):
            raise InputError(f"--replay-size must be at least {least:,}, to hold a batch and what led to it.")
        if self.hindsight and self.frame_stack > 1:
            raise InputError("--hindsight needs single goals, so leave out --frame-stack.")
