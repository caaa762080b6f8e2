"""The settings that recipes share, in the groups that `--help` shows. Each fact about one is stated here."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from toolkit.config.fields import setting
from toolkit.errors import InputError

_NameOrCallable = str | Callable[..., Any]
Env = _NameOrCallable
"""The type of `env`, for a `Config` that changes its default."""
Activation = Literal["tanh", "relu", "leaky-relu", "elu", "sigmoid"]
"""The type of each entry of `activation`."""
Optimizer = Literal["adam", "rmsprop", "rmsprop-tf", "adagrad", "sgd"]
"""The type of `optimizer`."""
CollectorName = Literal["async", "sync", "inline", "server", "ray", "device", "torchrl"]
"""The type of `collector`, for a `Config` that changes its default."""


StopOn = Literal["recent", "running", "eval"]


def _never_stops(config: Any, run: Any) -> str | bool:
    if config.stop_on == "eval" and not config.eval_every:
        return "--eval-every is 0"
    return config.stop_at is None and "there is no --stop-at"


def _not_towers(config: Any, run: Any) -> str | bool:
    return config.network != "towers" and "--network is not towers"


def _no_core(config: Any, run: Any) -> str | bool:
    return config.core == "mlp" and "--core is mlp"


def _no_box(config: Any, run: Any) -> str | bool:
    return not run.env.spaces.continuous and "the env has no Box actions"


def _no_gpu(config: Any, run: Any) -> str | bool:
    return run.device.type != "cuda" and "the run is on the CPU"


def _no_workers(config: Any, run: Any) -> str | bool:
    collector = getattr(config, "collector", None)
    return collector in ("inline", "device") and f"--collector {collector} has no workers"


def _no_local_workers(config: Any, run: Any) -> str | bool:
    return "Ray places its workers" if getattr(config, "collector", 0) == "ray" else _no_workers(config, run)


@dataclass(frozen=True, kw_only=True)
class Group:
    _title: ClassVar[str]

    def __post_init__(self) -> None:
        """Check settings against each other. A recipe that adds checks calls this too."""


@dataclass(frozen=True, kw_only=True)
class EnvSettings(Group):
    _title = "Env"

    env: Env = setting(
        "CartPole-v1",
        "A Gymnasium id, module:Id, module:callable or file.py:callable.",
        changeable=True,
        code=True,
    )
    env_kwargs: dict[str, Any] = setting({}, "Arguments for the env.", changeable=True)
    reset_kwargs: dict[str, Any] = setting({}, "Arguments for a plain env's reset().", changeable=True)
    actions: int | None = setting(
        None, "How many actions a plain env has, if it does not say.", least=1, most=10_000_000
    )
    wrappers: tuple[_NameOrCallable, ...] = setting(
        (), "Gymnasium's by name, or module:Name; arguments as 'Name(key=value)'.", changeable=True, code=True
    )
    frame_stack: int = setting(1, "Show this many of the last observations.", least=1, most=1_000)
    atari: bool = setting(False, "Skip four frames, and make them small and grey.")
    frame_size: int = setting(
        84,
        "Height and width of those frames.",
        least=16,
        most=210,
        ignored=lambda config, run: not config.atari and "there is no --atari",
    )
    vectorized: bool = setting(False, "Use the env's native vector form.", changeable=True)
    env_backend: Literal["gymnasium", "envpool"] = setting(
        "gymnasium",
        "envpool trains on EnvPool's form of the env, and evaluates on Gymnasium's.",
        changeable=True,
    )
    ignore_keys: tuple[str, ...] = setting((), "Observation keys to leave out.")
    info_sum: tuple[str, ...] = setting(
        (),
        "Numbers in info to sum over an episode, such as costs.holding. Others give their last value.",
        changeable=True,
        role="incidental",
    )
    max_episode_steps: int | None = setting(None, "Cut episodes at this length.", least=1)


@dataclass(frozen=True, kw_only=True)
class NavigationSettings(Group):
    _title = "Navigation"

    scenes: str | None = setting(None, "A folder of .h5 scenes.", changeable=True)
    targets: tuple[str, ...] = setting((), "scene:id,id for each scene.", changeable=True)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Group):
    _title = "Network"

    network: _NameOrCallable = setting(
        "towers", "towers, siamese, or your own as module:callable.", changeable=True, code=True
    )
    encoder: _NameOrCallable | None = setting(
        None, "Your own encoder, as module:callable.", changeable=True, code=True
    )
    critic_keys: tuple[str, ...] = setting((), "Observation keys that only the critic sees.")
    scene_heads: bool = setting(
        True,
        "Give each scene its own head of the siamese network.",
        ignored=lambda config, run: config.network != "siamese" and "--network is not siamese",
    )
    hidden: tuple[int, ...] = setting(
        (64, 64),
        "Widths of the hidden layers.",
        least=1,
        most=65_536,
        ignored=lambda config, run: config.network not in ("towers", "siamese") and "--network is your own",
    )
    activation: tuple[Activation, ...] = setting(
        ("tanh",), "One for all hidden layers, or one for each.", ignored=_not_towers
    )
    core: Literal["mlp", "gru", "lstm"] = setting("mlp", "A recurrent core after the hidden layers.")
    core_size: int = setting(64, "Width of the recurrent core.", least=1, most=65_536, ignored=_no_core)
    core_layers: int = setting(1, "Layers of the recurrent core.", least=1, most=100, ignored=_no_core)
    head_hidden: tuple[int, ...] = setting(
        (), "Widths of ReLU layers after the core.", least=1, most=65_536, ignored=_not_towers
    )
    shared_std: bool = setting(False, "One standard deviation for all Gaussian actions.", ignored=_no_box)
    squash_mean: bool = setting(False, "Pass the Gaussian's mean through tanh.", ignored=_no_box)
    log_std_scale: float = setting(
        1.0, "Multiplies the log std parameter; less moves it slower.", above=0, ignored=_no_box
    )
    log_std: float = setting(
        0.0, "First log standard deviation of Gaussian actions.", least=-20, most=20, ignored=_no_box
    )
    scale_actions: bool = setting(
        True,
        "Centre and scale Gaussian actions by their bounds, where those are far from [-1, 1].",
        before=False,
    )
    scale_images: bool = setting(True, "Scale uint8 images by their bounds, and not by 255.", before=False)
    normalize: bool = setting(True, "Standardise vector observations and scale rewards, as the run goes.")
    normalize_images: bool = setting(
        False,
        "Standardise each pixel, as the run goes. What moves then stands out from a fixed background.",
        ignored=lambda config, run: (
            (not run.env.spaces.has_images and "the env has no images")
            or (config.encoder is not None and "--encoder is your own")
            or _not_towers(config, run)
        ),
    )
    normalize_rewards: bool = setting(
        True,
        "Turn off to have --normalize leave the rewards alone.",
        ignored=lambda config, run: not config.normalize and "--normalize is off",
    )
    reward_clip: float | None = setting(None, "Clip raw rewards to this size for training.", above=0)
    reward_scale: float = setting(1.0, "Multiplies the rewards that are trained on.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.activation) not in (1, len(self.hidden)) or not self.activation:
            raise InputError(f"--activation takes one name, or {len(self.hidden)}: one for each of --hidden.")


@dataclass(frozen=True, kw_only=True)
class TeamSettings(Group):
    _title = "Agents"

    share: bool = setting(True, "Agents with the same spaces share a policy.")
    critic: Literal["central", "local"] = setting(
        "central", "central also sees the env's state, or else every agent's observation."
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Group):
    _title = "Training"

    frames: int = setting(1_000_000, "Agent steps to train for.", least=1, changeable=True)
    stop_at: float | None = setting(None, "Stop when the return reaches this.", changeable=True)
    stop_on: StopOn = setting(
        "recent",
        "What --stop-at reads: the return of the last 20 episodes or more, a slow average, or evaluation's.",
        changeable=True,
        role="handling",
        before="running",
        ignored=_never_stops,
    )
    time_limit: float | None = setting(
        None,
        "Save and stop after this many seconds; each resume gets as many.",
        above=0,
        changeable=True,
        role="incidental",
    )
    seed: int = setting(1, "Seeds the envs, the weights and the sampling.", least=0, role="incidental")
    envs: int = setting(8, "Envs for each learner.", least=1, most=1_000_000)
    steps: int = setting(128, "Steps of each env in one batch.", least=1)
    gamma: float = setting(0.99, "Discount.", least=0, most=1)
    lr: float = setting(3e-4, "Learning rate.", least=0)
    init_from: str | None = setting(None, "Start from this run's weights, where they fit.", changeable=True)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Group):
    """What a `Learner` reads. Add it to the bases of an `AgentConfig` to use one."""

    _title = "Optimiser"

    optimizer: Optimizer = setting("adam", "rmsprop-tf starts its average at 1, with epsilon in the root.")
    lr_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 at --frames.")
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
    precision: Literal["auto", "float32", "bfloat16", "bf16"] = setting(
        "auto",
        "Of the network during updates; auto is bfloat16 (or bf16) where that is known to be faster.",
        changeable=True,
        before="float32",
    )


@dataclass(frozen=True, kw_only=True)
class MachineSettings(Group):
    _title = "Machine"

    device: str = setting(
        "auto",
        "cpu, cuda, cuda:N, or auto: a GPU, unless the network is too small to gain.",
        changeable=True,
        role="handling",
    )
    threads: int = setting(
        1, "Torch threads in the learner.", least=1, most=1_024, changeable=True, role="handling"
    )
    compile: Literal["auto", "on", "off"] = setting(
        "auto",
        "Compile the update; auto does if the run is long enough to gain. off runs the policy eagerly too.",
        changeable=True,
        role="handling",
    )
    pin_memory: bool = setting(
        False,
        "GPU: copy through pinned memory, without waiting.",
        changeable=True,
        role="handling",
        ignored=_no_gpu,
    )
    cuda_graphs: bool = setting(
        False,
        "GPU: replay updates and inference as CUDA graphs.",
        changeable=True,
        role="handling",
        ignored=_no_gpu,
    )
    env_timeout: float = setting(
        300.0,
        "Seconds without progress after which a worker or rank is hung.",
        above=0,
        changeable=True,
        role="incidental",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")


@dataclass(frozen=True, kw_only=True)
class RecordSettings(Group):
    _title = "Run folder and evaluation"

    out: str | None = setting(
        None, "The run folder. By default a new one under runs/.", changeable=True, role="command"
    )
    log_every: int = setting(
        0, "Frames between metric rows; 0 is every batch.", least=0, changeable=True, role="handling"
    )
    logger: Literal["none", "tensorboard", "wandb", "mlflow"] = setting(
        "none", "Also send the metric rows there.", changeable=True, role="incidental"
    )
    eval_every: int = setting(
        50_000, "Frames between evaluations; 0 is only at the end.", least=0, changeable=True, role="handling"
    )
    eval_episodes: int = setting(10, "Episodes in one evaluation.", least=1, most=1_000_000, changeable=True)
    eval_sample: bool = setting(False, "Sample actions in evaluation.", changeable=True)
    eval_max_episode_steps: int | None = setting(
        None, "Cut evaluation episodes here instead.", least=1, changeable=True
    )
    eval_env: Env | None = setting(None, "Evaluate in this env instead.", changeable=True, code=True)
    eval_env_kwargs: dict[str, Any] = setting(
        {}, "Arguments for the evaluation's env, on top of --env-kwargs.", changeable=True
    )
    best_by: str = setting(
        "return", "The evaluation figure that picks best.pt; min:NAME if less is better.", role="incidental"
    )
    save_every: int = setting(
        50_000, "Frames between checkpoints; 0 is only at the end.", least=0, changeable=True, role="handling"
    )
    preset: str = setting(
        "auto", "A preset's name, none, or auto to pick by env.", changeable=True, role="incidental"
    )
    resume: bool = setting(
        False, "Continue --out if it holds a run, else start one.", changeable=True, role="command"
    )
    trust_code: bool = setting(
        False, "On resume, import the code that the run names.", changeable=True, role="command"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and not self.out:
            raise InputError("--resume needs --out, the folder to continue in.")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(TrainingSettings):
    _title = "Collection"

    workers: int | None = setting(
        None,
        "Acting processes. By default one a core.",
        least=1,
        most=10_000,
        changeable=True,
        ignored=_no_workers,
    )
    worker_restarts: int = setting(
        0,
        "Times to start anew after a worker fails or hangs.",
        least=0,
        changeable=True,
        role="incidental",
        ignored=_no_workers,
    )
    pin_cpus: bool = setting(
        False,
        "Pin the learner and each worker to one core.",
        changeable=True,
        role="handling",
        ignored=_no_local_workers,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.workers or 0) > self.envs:
            raise InputError(f"--workers {self.workers} needs as many envs, but --envs is {self.envs}.")
        if self.pin_cpus and not hasattr(os, "sched_setaffinity"):
            raise InputError("--pin-cpus works only on Linux. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class CollectorSettings(WorkerSettings):
    _title = "Collection"

    collector: CollectorName = setting(
        "async",
        "async: workers act while the learner trains. sync: they wait for it. inline: no workers. "
        "server: workers only step envs, and the learner's device acts for them all. "
        "ray: async, on Ray actors. device: a batched env of tensors on the learner's device. "
        "torchrl: async, with TorchRL's own loop and the env's transforms.",
        changeable=True,
    )
