"""The shared settings of networks, optimisers and replay, in the groups that `--help` shows."""

from dataclasses import dataclass
from typing import Any, Literal

from toolkit.config.budget import share_of_frames
from toolkit.config.fields import setting
from toolkit.config.groups import Group, NameOrCallable
from toolkit.errors import InputError

Activation = Literal["tanh", "relu", "leaky-relu", "elu", "sigmoid"]
"""The type of each entry of `activation`."""
Optimizer = Literal["adam", "rmsprop", "rmsprop-tf", "adagrad", "sgd"]
"""The type of `optimizer`."""


def _network(config: Any) -> Any:
    return getattr(config, "network", "towers")


def _not_towers(config: Any, run: Any) -> str | bool:
    return _network(config) != "towers" and "--network is not towers"


def _own_network(config: Any, run: Any) -> str | bool:
    return _network(config) not in ("towers", "siamese") and "--network is your own"


def no_core(config: Any, run: Any) -> str | bool:
    return config.core == "mlp" and "--core is mlp"


def _no_box(config: Any, run: Any) -> str | bool:
    return not run.env.spaces.continuous and "the env has no Box actions"


def _no_pixels_to_normalize(config: Any, run: Any) -> str | bool:
    if not run.env.spaces.has_images:
        return "the env has no images"
    if config.encoder is not None:
        return "--encoder is your own"
    return _not_towers(config, run)


@dataclass(frozen=True, kw_only=True)
class VarianceSettings(Group):
    _title = "Normalisers"

    normalize_eps: float | None = setting(
        None, "Add this to each variance, which hides what is in smaller units.", above=0, before=1e-8
    )


@dataclass(frozen=True, kw_only=True)
class NormalizerSettings(VarianceSettings):
    """What an agent's normaliser reads. Add it to the bases of an `AgentConfig` to give yours one."""

    _title = "Normalisers"

    normalize: bool = setting(True, "Standardise vector observations, as the run goes.")
    normalize_rewards: bool = setting(
        True,
        "Scale rewards by the spread of returns. Where that is the default, --no-normalize stops it too.",
        ignored=lambda config, run: not config.normalize and "--normalize is off",
    )
    reward_clip: float | None = setting(None, "Clip raw rewards to this size for training.", above=0)
    reward_scale: float = setting(1.0, "Multiplies the rewards that are trained on.", above=0)

    @property
    def _scales_by_returns(self) -> bool:
        return self.normalize and self.normalize_rewards


@dataclass(frozen=True, kw_only=True)
class LayerSettings(NormalizerSettings):
    """The stages that every built-in recipe's networks have."""

    _title = "Network"

    normalize_images: bool = setting(
        False,
        "Standardise each pixel, as the run goes. What moves then stands out from a fixed background.",
        ignored=_no_pixels_to_normalize,
    )
    encoder: NameOrCallable | None = setting(
        None, "matching, for a goal picture, or your own as module:callable.", changeable=True, code=True
    )
    critic_keys: tuple[str, ...] = setting((), "Observation keys that only the critic sees.")
    hidden: tuple[int, ...] = setting(
        (64, 64), "Widths of the hidden layers.", least=1, most=65_536, ignored=_own_network
    )
    activation: tuple[Activation, ...] = setting(
        ("tanh",), "One for all hidden layers, or one for each.", ignored=_not_towers
    )
    layer_norm: bool = setting(
        False, "Normalise the hidden layers; in sac, td3 and iql, the critics'.", ignored=_not_towers
    )
    core: Literal["mlp", "gru", "lstm"] = setting("mlp", "A recurrent core, for a memory.")
    core_size: int = setting(64, "Width of the recurrent core.", least=1, most=65_536, ignored=no_core)
    core_layers: int = setting(1, "Layers of the recurrent core.", least=1, most=100, ignored=no_core)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.activation) not in (1, len(self.hidden)) or not self.activation:
            raise InputError(f"--activation takes one name, or {len(self.hidden)}: one for each of --hidden.")


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(LayerSettings):
    """All that shapes an `ActorCritic`."""

    _title = "Network"

    network: NameOrCallable = setting(
        "towers", "towers, siamese, or your own as module:callable.", changeable=True, code=True
    )
    scene_heads: bool = setting(
        True,
        "Give each scene its own head of the siamese network.",
        ignored=lambda config, run: config.network != "siamese" and "--network is not siamese",
    )
    head_hidden: tuple[int, ...] = setting(
        (), "Widths of ReLU layers after the core.", least=1, most=65_536, ignored=_not_towers
    )
    critic_gain: float = setting(
        1.0,
        "Size of the critic's first output weights. At 0 it invents no advantages before a reward.",
        least=0,
        before=1.0,
        ignored=_not_towers,
    )
    shared_std: bool = setting(False, "One standard deviation for all Gaussian actions.", ignored=_no_box)
    squash_mean: bool = setting(False, "Pass the Gaussian's mean through tanh.", ignored=_no_box)
    log_std_scale: float = setting(
        1.0, "Multiplies the log std parameter; less moves it slower.", above=0, ignored=_no_box
    )
    log_std: float = setting(
        0.0,
        "First log standard deviation of Gaussian actions.",
        least=-20,
        most=20,
        ignored=_no_box,
        search="-2:0.5",
    )
    scale_actions: bool = setting(True, "Centre and scale Gaussian actions by their bounds.", before=False)
    scale_near_bounds: bool = setting(
        True, "Also where those are from [-0.25, 0.25] to [-4, 4].", before=False
    )
    scale_images: bool = setting(True, "Scale uint8 images by their bounds, and not by 255.", before=False)


@dataclass(frozen=True, kw_only=True)
class TeamSettings(Group):
    _title = "Agents"

    share: bool = setting(True, "Agents with the same spaces share a policy.")
    critic: Literal["central", "local"] = setting(
        "central", "central also sees the env's state, or else every agent's observation."
    )


@dataclass(frozen=True, kw_only=True)
class GameSettings(Group):
    _title = "Game"

    share: bool = setting(True, "Seats with the same spaces share a policy.")
    past_games: float = setting(
        0.2, "The share of games in which all seats but one are played by an earlier policy.", least=0, most=1
    )
    information: Literal["auto", "perfect", "hidden"] = setting(
        "auto", "Where it is hidden, the trained policy samples its moves. auto asks the game."
    )

    def is_hidden(self, spaces: Any) -> bool:
        """Whether information counts as hidden in the game that has these `spaces`."""
        return spaces.is_hidden if self.information == "auto" else self.information == "hidden"


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings(Group):
    _title = "Optimiser"

    precision: Literal["auto", "float32", "bfloat16", "bf16"] = setting(
        "auto",
        "Of the networks' products in an update; auto is bfloat16 (or bf16) where known to be faster.",
        changeable=True,
        before="float32",
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(PrecisionSettings):
    """What `make_optimizer` and a `Learner` read. Add it to the bases of an `AgentConfig` to use them."""

    _title = "Optimiser"

    optimizer: Optimizer = setting("adam", "rmsprop-tf starts its average at 1, with epsilon in the root.")
    lr_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 at --frames.")
    lr_end: float | None = setting(
        None, "Let the learning rate fall in a line to this, at --frames.", least=0
    )
    optimizer_eps: float = setting(
        1e-5,
        "Added to the optimiser's denominator.",
        above=0,
        ignored=lambda config, run: config.optimizer == "sgd" and "--optimizer is sgd",
    )
    rmsprop_alpha: float = setting(
        0.99,
        "Decay of RMSprop's average.",
        least=0,
        most=1,
        ignored=lambda config, run: "rmsprop" not in config.optimizer and "--optimizer is not rmsprop",
    )
    max_grad_norm: float = setting(0.5, "Clip the gradient to this norm; 0 does not clip.", least=0)


@dataclass(frozen=True, kw_only=True)
class CriticSettings(Group):
    """For a recipe whose `Learner` trains an actor and a critic."""

    _title = "Algorithm"

    value_weight: float = setting(0.5, "Weight of the critic's loss.", above=0)
    burn_in: int = setting(0, "Batches at the start that train only the critic.", least=0)


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(Group):
    """For a recipe that shuffles `Learner.samples` of a collected batch."""

    _title = "Algorithm"

    sequence: int = setting(
        16, "Steps that gradients flow back through in a recurrent core.", least=1, ignored=no_core
    )

    def __post_init__(self: Any) -> None:
        super().__post_init__()
        if self.core != "mlp" and self.steps % self.sequence:
            raise InputError(f"--sequence {self.sequence} must divide --steps {self.steps}.")


@dataclass(frozen=True, kw_only=True)
class PPOSettings(SequenceSettings, CriticSettings):
    """For a recipe that makes several clipped passes over each collected batch."""

    _title = "Algorithm"

    minibatch: int = setting(128, "Frames in one update.", least=1, search=(64, 128, 256, 512))
    epochs: int = setting(10, "Passes over each batch.", least=1, most=100_000, search="3:20")
    clip: float = setting(
        0.2, "How far the probability ratio may move from 1.", above=0, most=0.99, search="0.1:0.4"
    )
    clip_schedule: Literal["constant", "linear"] = setting(
        "constant", "linear falls to 0 at --frames.", before="constant"
    )
    gae_lambda: float = setting(
        0.95, "0 trusts the critic; 1 trusts the rewards.", least=0, most=1, search="0.7:1"
    )
    lag_correction: bool = setting(
        True,
        "Learn from a batch that older weights played as if the present ones had.",
        ignored=lambda config, run: not config.acts_ahead and "the collector does not act ahead",
    )
    target_kl: float | None = setting(
        None,
        "Leave a batch after an epoch whose KL passes this.",
        above=0,
        ignored=lambda config, run: config.epochs == 1 and "there is one epoch",
    )

    def loss_options(self: Any) -> dict[str, Any]:
        """For `ClipPPOLoss` and its kin: `clip`, `entropy`, `value_weight`, and a squared error."""
        return {
            "clip_epsilon": self.clip,
            "entropy_coeff": self.entropy,
            "critic_coeff": self.value_weight,
            "loss_critic_type": "l2",
            "log_explained_variance": False,
            "functional": False,
        }

    def clip_at(self, progress: float) -> float:
        """`clip`, for a run that is `progress` (0 to 1) of the way through."""
        return self.clip * (1 - progress if self.clip_schedule == "linear" else 1)


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(Group):
    _title = "Replay"

    replay_size: int = setting(1_000_000, "Frames that the replay memory holds.", least=1)
    replay_ratio: float = setting(
        256.0, "Frames trained on for each frame collected.", above=0, most=1_000_000
    )
    minibatch: int = setting(256, "Frames in one update.", least=1)
    warm_up: int = setting(share_of_frames(0.02, 10_000), "Frames before the first update.", least=0)
    random_start: bool = setting(
        True, "Turn off to have the policy itself play the warm-up, as it does with --init-from."
    )
    n_step: int = setting(
        1, "Steps of reward in a target, before a critic's estimate.", least=1, most=1_000, search="1:5"
    )
    priority: float = setting(0.0, "Draw frames by their error to this power; 0 is uniform.", least=0, most=1)
    hindsight: float = setting(
        0.0, "For a goal env: the share of samples that aim at a goal which was reached.", least=0, most=1
    )
    replay_dir: str | None = setting(
        None, "Keep the replay memory on disk, in this folder.", changeable=True, role="incidental"
    )


@dataclass(frozen=True, kw_only=True)
class DataSettings(Group):
    """For a recipe that reads a log."""

    _title = "Log"

    data: str | None = setting(
        None,
        "A log: .npz, CSV, Parquet or a Minari id. With an env's frames, it is half of each minibatch.",
        changeable=True,
    )
    columns: dict[str, Any] = setting(
        {},
        "A table's columns, as in observations=a,b action=c reward=d episode=e.",
        ignored=lambda config, run: not config.data and "there is no --data",
    )
