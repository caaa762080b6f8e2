"""The combinations of settings that a recipe's `Config` starts from."""

from dataclasses import dataclass

from toolkit.config.base import BaseConfig
from toolkit.config.fields import setting
from toolkit.config.groups import (
    CollectorName,
    CollectorSettings,
    NavigationSettings,
    RankSettings,
    WorkerSettings,
)
from toolkit.config.learning_groups import (
    Activation,
    DataSettings,
    LayerSettings,
    NetworkSettings,
    OptimizerSettings,
    PrecisionSettings,
    ReplaySettings,
    TeamSettings,
    VarianceSettings,
    no_core,
)
from toolkit.errors import InputError, notice


@dataclass(frozen=True, kw_only=True)
class RunConfig(NavigationSettings, OptimizerSettings, NetworkSettings, BaseConfig):
    """Base of the `Config` of a recipe that trains the built-in `ActorCritic` with a `Learner`."""

    entropy: float = setting(0.0, "Weight of the entropy bonus.", least=0, search="1e-4:0.05:log")


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(RunConfig, WorkerSettings):
    """A `RunConfig` for a recipe with acting processes."""


@dataclass(frozen=True, kw_only=True)
class CollectorConfig(WorkerConfig, CollectorSettings):
    """A `RunConfig` for a recipe that lets the user choose a collector."""

    @property
    def acts_ahead(self) -> bool:
        """Whether the collector plays a batch with the weights from before the last update."""
        return self.collector in ("async", "ray", "torchrl")


@dataclass(frozen=True, kw_only=True)
class TeamConfig(CollectorConfig, TeamSettings):
    """A `CollectorConfig` for a recipe that trains a `Team` on a PettingZoo env."""


@dataclass(frozen=True, kw_only=True)
class AgentConfig(BaseConfig, CollectorSettings):
    """Base of the `Config` of a recipe with its own networks and update: env, collector and run alone."""


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig, ReplaySettings, PrecisionSettings, VarianceSettings):
    """An `AgentConfig` for a recipe with a `Replay`."""

    _title = "Normalisers"

    collector: CollectorName = "inline"
    envs: int = 1
    steps: int = 16
    log_every: int = 1_000
    eval_every: int = 10_000
    normalize: bool = setting(False, "Standardise vector observations, as the run goes.")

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


@dataclass(frozen=True, kw_only=True)
class QLearningConfig(
    OffPolicyConfig, LayerSettings, OptimizerSettings, NavigationSettings, RankSettings, DataSettings
):
    """An `OffPolicyConfig` with the flags of the network, the optimiser and ranks, as `sac` has them.

    Its recipe builds networks with `perceptron`, and calls `make_optimizer` and `add_features`.
    """

    _title = "Replay"

    hidden: tuple[int, ...] = (256, 256)
    activation: tuple[Activation, ...] = ("relu",)
    normalize: bool = setting(
        True,
        "Standardise vector observations, as the run goes.",
        ignored=lambda config, run: config.encoder and not config.critic_keys and "--encoder is your own",
    )
    normalize_rewards: bool = setting(
        True, "Scale rewards by the spread of returns.", before=False, ignored=lambda config, run: False
    )
    optimizer_eps: float = 1e-8
    max_grad_norm: float = 0.0
    sequence: int = setting(
        16,
        "Steps that gradients flow back through in a recurrent core.",
        least=1,
        most=1_000,
        ignored=no_core,
    )
    core_burn_in: int = setting(
        8, "Steps before a sequence that only refresh its stored state.", least=0, most=1_000, ignored=no_core
    )

    @property
    def _scales_by_returns(self) -> bool:
        return self.normalize_rewards

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and (self.priority or self.info_keys):
            raise InputError(
                "A log's steps have no priorities and no info. Leave out --priority and --info-keys."
            )
        if self.core == "mlp":
            return
        if self.minibatch % self.sequence:
            raise InputError(f"--sequence {self.sequence} must divide --minibatch {self.minibatch}.")
        if self.n_step > self.sequence:
            raise InputError(f"--n-step {self.n_step} needs a --sequence of at least as many steps.")
        if self.hindsight:
            raise InputError("--hindsight changes the goals that a core has seen, so leave out --core.")
