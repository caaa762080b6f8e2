"""The settings that every recipe has, and the order in which their sources win."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from toolkit.config.fields import check_all, setting, settings_of
from toolkit.config.files import layered, pick_preset, read_toml, require_trust, to_stored
from toolkit.errors import InputError

_NameOrCallable = str | Callable[..., Any]
Env = _NameOrCallable
"""The type of `env`, for a `Config` that changes its default."""
Activation = Literal["tanh", "relu", "leaky-relu", "elu", "sigmoid"]
"""The type of each entry of `activation`."""
Optimizer = Literal["adam", "rmsprop", "rmsprop-tf", "adagrad", "sgd"]
"""The type of `optimizer`."""
# These say how one command was started, not what the run is.
_NOT_STORED = ("out", "resume", "trust_code")


class _Resolving(type):
    """Makes `Config(...)` lay its keywords over the preset, as flags are laid over it."""

    def __call__(cls, **given: Any) -> Any:
        given = check_all(cls, given)
        stored_file = Path(given.get("out") or "") / "config.toml"
        if given.get("resume") and given.get("out") and stored_file.exists():
            beneath = _read_settings(cls, stored_file)
            require_trust(beneath, given, given.get("trust_code", False))
            given["preset"] = "none"
        else:
            defaults = settings_of(cls)
            env = given.get("env", defaults["env"].default)
            name = given.get("preset", defaults["preset"].default)
            given["preset"], preset = pick_preset(cls.presets or cls.recipe, name, env)  # type: ignore[attr-defined]
            beneath = check_all(cls, preset)
        return super().__call__(**layered(beneath, given))


def _read_settings(config_class: type, path: str | Path) -> dict[str, Any]:
    values = read_toml(path)
    try:
        return check_all(config_class, values)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig(metaclass=_Resolving):
    """Base of every recipe's `Config`. An instance is checked, and already holds its preset's values."""

    recipe: ClassVar[str] = "custom"
    """Stored with each run, which only a recipe of the same name may resume."""
    presets: ClassVar[str | None] = None
    """Another recipe's name, to use its presets."""

    env: Env = setting(
        "CartPole-v1", "A Gymnasium id, module:Id, module:callable or file.py:callable.", changeable=True
    )
    env_kwargs: dict[str, Any] = setting({}, "Arguments for the env.", changeable=True)
    reset_kwargs: dict[str, Any] = setting({}, "Arguments for a plain env's reset().", changeable=True)
    actions: int | None = setting(None, "How many actions a plain env has, if it does not say.", least=1)
    scenes: str | None = setting(None, "Navigation: a folder of .h5 scenes.", changeable=True)
    targets: tuple[str, ...] = setting((), "Navigation: scene:id,id for each scene.", changeable=True)
    wrappers: tuple[_NameOrCallable, ...] = setting(
        (), "Gymnasium's by name, or module:Name; arguments as 'Name(key=value)'.", changeable=True
    )
    frame_stack: int = setting(1, "Show this many of the last observations.", least=1)
    atari: bool = setting(False, "Skip four frames, and make them 84x84 and grey.")
    vectorized: bool = setting(False, "Use the env's native vector form.", changeable=True)
    env_backend: Literal["gymnasium", "envpool"] = setting(
        "gymnasium",
        "envpool trains on EnvPool's form of the env, and evaluates on Gymnasium's.",
        changeable=True,
    )
    ignore_keys: tuple[str, ...] = setting((), "Observation keys to leave out.")
    max_episode_steps: int | None = setting(None, "Cut episodes at this length.", least=1)
    frames: int = setting(1_000_000, "Agent steps to train for.", least=1, changeable=True)
    stop_at: float | None = setting(None, "Stop when the running return passes this.", changeable=True)
    seed: int = setting(1, "Seeds the envs, the weights and the sampling.", least=0)
    envs: int = setting(8, "Envs for each learner.", least=1)
    steps: int = setting(128, "Steps of each env in one batch.", least=1)

    network: _NameOrCallable = setting(
        "towers", "towers, siamese, or your own as module:callable.", changeable=True
    )
    encoder: _NameOrCallable | None = setting(None, "Your own encoder, as module:callable.", changeable=True)
    critic_keys: tuple[str, ...] = setting((), "Observation keys that only the critic sees.")
    init_from: str | None = setting(None, "Start from this run's weights, where they fit.", changeable=True)
    scene_heads: bool = setting(True, "Give each scene its own head of the siamese network.")
    hidden: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", least=1)
    activation: tuple[Activation, ...] = setting(("tanh",), "One for all hidden layers, or one for each.")
    core: Literal["mlp", "gru", "lstm"] = setting("mlp", "A recurrent core after the hidden layers.")
    core_size: int = setting(64, "Width of the recurrent core.", least=1)
    core_layers: int = setting(1, "Layers of the recurrent core.", least=1)
    head_hidden: tuple[int, ...] = setting((), "Widths of ReLU layers after the core.", least=1)
    shared_std: bool = setting(False, "One standard deviation for all Gaussian actions.")
    squash_mean: bool = setting(False, "Pass the Gaussian's mean through tanh.")
    log_std_scale: float = setting(1.0, "Multiplies the log std parameter; less moves it slower.", above=0)
    log_std: float = setting(0.0, "First log standard deviation of Gaussian actions.", least=-20, most=20)
    normalize: bool = setting(True, "Standardise vector observations and scale rewards, as the run goes.")
    normalize_rewards: bool = setting(True, "Turn off to have --normalize leave the rewards alone.")
    reward_clip: float | None = setting(None, "Clip raw rewards to this size for training.", above=0)
    reward_scale: float = setting(1.0, "Multiplies the rewards that are trained on.", above=0)

    gamma: float = setting(0.99, "Discount.", least=0, most=1)
    entropy: float = setting(0.0, "Weight of the entropy bonus.", least=0)
    optimizer: Optimizer = setting("adam", "rmsprop-tf starts its average at 1, with epsilon in the root.")
    lr: float = setting(3e-4, "Learning rate.", least=0)
    lr_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 at --frames.")
    optimizer_eps: float = setting(1e-5, "Added to the optimiser's denominator.", above=0)
    rmsprop_alpha: float = setting(0.99, "Decay of RMSprop's average.", least=0, most=1)
    max_grad_norm: float = setting(0.5, "Clip the gradient to this norm; 0 does not clip.", least=0)

    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", changeable=True)
    threads: int = setting(1, "Torch threads in the learner.", least=1, changeable=True)
    compile: Literal["auto", "on", "off"] = setting(
        "auto", "Compile the update; auto does if the run is long enough to gain.", changeable=True
    )
    precision: Literal["float32", "bf16"] = setting(
        "float32", "bf16 runs the network in bfloat16 during updates.", changeable=True
    )
    pin_memory: bool = setting(False, "GPU: copy through pinned memory, without waiting.", changeable=True)
    cuda_graphs: bool = setting(False, "GPU: replay updates and inference as CUDA graphs.", changeable=True)
    env_timeout: float = setting(
        300.0, "Seconds without progress after which a worker or rank is hung.", above=0, changeable=True
    )

    out: str | None = setting(None, "The run folder. By default a new one under runs/.", changeable=True)
    log_every: int = setting(0, "Frames between metric rows; 0 is every batch.", least=0, changeable=True)
    logger: Literal["none", "tensorboard", "wandb", "mlflow"] = setting(
        "none", "Also send the metric rows there.", changeable=True
    )
    eval_every: int = setting(
        50_000, "Frames between evaluations; 0 is only at the end.", least=0, changeable=True
    )
    eval_episodes: int = setting(10, "Episodes in one evaluation.", least=1, changeable=True)
    eval_sample: bool = setting(False, "Sample actions in evaluation.", changeable=True)
    eval_max_episode_steps: int | None = setting(
        None, "Cut evaluation episodes here instead.", least=1, changeable=True
    )
    save_every: int = setting(
        50_000, "Frames between checkpoints; 0 is only at the end.", least=0, changeable=True
    )
    preset: str = setting("auto", "A preset's name, none, or auto to pick by env.", changeable=True)
    resume: bool = setting(False, "Continue --out if it holds a run, else start one.", changeable=True)
    trust_code: bool = setting(False, "On resume, import the code that the run names.", changeable=True)

    def __post_init__(self) -> None:
        """Check settings against each other. A recipe that adds checks calls this too."""
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        if len(self.activation) not in (1, len(self.hidden)) or not self.activation:
            raise InputError(f"--activation takes one name, or {len(self.hidden)}: one for each of --hidden.")
        if self.resume and not self.out:
            raise InputError("--resume needs --out, the folder to continue in.")

    @classmethod
    def from_file(cls, path: str | Path, **given: Any) -> Self:
        """The config in a TOML file, with `given` laid over it."""
        return cls(**layered(_read_settings(cls, path), check_all(cls, given)))


def stored_settings(config: RunConfig) -> dict[str, Any]:
    """What `config.toml` and checkpoints hold. It names no preset, so retuning one cannot change it."""
    values = {name: getattr(config, name) for name in settings_of(type(config)) if name not in _NOT_STORED}
    return to_stored(values | {"preset": "none"})
