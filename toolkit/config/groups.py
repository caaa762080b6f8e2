"""The shared settings of envs, collection and the run, in the groups that `--help` shows."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from toolkit.config.criteria import Criterion, Limit, criterion
from toolkit.config.fields import setting
from toolkit.errors import InputError

NameOrCallable = str | Callable[..., Any]
Env = NameOrCallable
"""The type of `env`, for a `Config` that changes its default."""
CollectorName = Literal["async", "sync", "inline", "server", "ray", "device", "torchrl"]
"""The type of `collector`, for a `Config` that changes its default."""


StopOn = Literal["recent", "running", "eval"]
ATARI_FRAME_SIZE = 84
OPEN_SPIEL = "open_spiel:"  # before the name of a game, which is not code
WITHOUT_WORKERS = ("inline", "device", "thread")


def _never_stops(config: Any, run: Any) -> str | bool:
    if config.stop_on == "eval" and not config.eval_every:
        return "--eval-every is 0"
    return config.stop_at is None and "there is no --stop-at"


def _no_gpu(config: Any, run: Any) -> str | bool:
    return run.device.type != "cuda" and "the run is on the CPU"


def _no_workers(config: Any, run: Any) -> str | bool:
    collector = getattr(config, "collector", None)
    return collector in WITHOUT_WORKERS and f"--collector {collector} has no workers"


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
        "A Gymnasium id, module:Id, module:callable, file.py:callable or open_spiel:GAME.",
        changeable=True,
        code=True,
    )
    env_kwargs: dict[str, Any] = setting({}, "Arguments for the env.", changeable=True)
    reset_kwargs: dict[str, Any] = setting({}, "Arguments for a plain env's reset().", changeable=True)
    actions: int | None = setting(
        None, "How many actions a plain env has, if it does not say.", least=1, most=10_000_000
    )
    wrappers: tuple[NameOrCallable, ...] = setting(
        (), "Gymnasium's by name, or module:Name; arguments as 'Name(key=value)'.", changeable=True, code=True
    )
    frame_stack: int = setting(1, "Show this many of the last observations.", least=1, most=1_000)
    atari: bool = setting(False, "Skip four frames, and make them small and grey.")
    frame_size: int | None = setting(
        None,
        "Shrink every image to this height and width. With --atari, 84 by default.",
        least=16,
        most=10_000,
        ignored=lambda config, run: not run.env.spaces.has_images and "the env has no images",
    )
    vectorized: bool = setting(False, "Use the env's native vector form.", changeable=True)
    env_backend: Literal["gymnasium", "envpool"] = setting(
        "gymnasium",
        "envpool trains on EnvPool's form of the env, and evaluates on Gymnasium's if there is one.",
        changeable=True,
    )
    ignore_keys: tuple[str, ...] = setting((), "Observation keys to leave out.")
    info_sum: tuple[str, ...] = setting(
        (),
        "Numbers in info to sum over an episode, such as costs.holding. Others give their last value.",
        changeable=True,
        role="incidental",
    )
    info_keys: tuple[str, ...] = setting(
        (), 'Numbers in info to keep for each step, in the batch under ("next", "info", KEY).'
    )
    max_episode_steps: int | None = setting(None, "Cut episodes at this length.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.atari and self.frame_size is None:
            object.__setattr__(self, "frame_size", ATARI_FRAME_SIZE)


@dataclass(frozen=True, kw_only=True)
class NavigationSettings(Group):
    _title = "Navigation"

    scenes: str | None = setting(None, "A folder of .h5 scenes.", changeable=True)
    targets: tuple[str, ...] = setting((), "scene:id,id for each scene.", changeable=True)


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
    gamma: float = setting(0.99, "Discount.", least=0, most=1, search=(0.9, 0.95, 0.98, 0.99, 0.995, 0.999))
    lr: float = setting(3e-4, "Learning rate.", least=0, search="1e-4:5e-3:log")
    init_from: str | None = setting(None, "Start from this run's weights, where they fit.", changeable=True)


@dataclass(frozen=True, kw_only=True)
class MachineSettings(Group):
    _title = "Machine"

    device: str = setting(
        "auto",
        "cpu, cuda, cuda:N, or auto: a GPU, unless the network is too small to gain.",
        changeable=True,
        role="handling",
    )
    threads: int | None = setting(
        None,
        "The learner's threads. By default torch has one, and a compiled update the free cores that help.",
        least=1,
        most=1_024,
        changeable=True,
        role="handling",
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
        "return",
        "The evaluation figure that picks best.pt, or min:NAME, and any limits, as in 'return,cost<=5'.",
        role="incidental",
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
        summed = [limit.figure for limit in criterion(self.best_by).limits if limit.is_on_a_sum]
        if summed:
            object.__setattr__(self, "info_sum", tuple(dict.fromkeys([*vars(self)["info_sum"], *summed])))
        if self.resume and not self.out:
            raise InputError("--resume needs --out, the folder to continue in.")


@dataclass(frozen=True, kw_only=True)
class CostSettings(RecordSettings, EnvSettings):
    """Put it first among a `Config`'s bases, for a recipe that keeps a cost under a limit.

    The batch then has `("next", "info", config.cost)`, the built-in critic gives the cost's value after the
    reward's, and `best.pt` and `--stop-at` heed the limit.
    """

    _title = "Limit"
    cost_critic: ClassVar[bool] = True

    cost: str = setting("cost", "The key of each step's cost in info.")
    cost_limit: float | None = setting(None, "The most that an episode's cost may sum to, on average.")

    def __post_init__(self) -> None:
        for name in ("info_keys", "info_sum"):
            object.__setattr__(self, name, tuple(dict.fromkeys([*getattr(self, name), self.cost])))
        if self.cost_limit is not None:
            aim, limits = criterion(self.best_by)
            others = [own for own in limits if (own.figure, own.is_upper) != (self.cost, True)]
            wanted = Criterion(aim, [*others, Limit(self.cost, True, self.cost_limit)])
            object.__setattr__(self, "best_by", str(wanted))
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class RankSettings(Group):
    """Add it to a `Config`'s bases, pass `train` to `Run`, and give each part `run.ranks`."""

    _title = "Machine"

    ranks: int = setting(1, "Learner processes, one for each GPU.", least=1, most=1024, changeable=True)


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
