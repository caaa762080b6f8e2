"""The size of a run, before anything is allocated: whether it fits, and whether it needs a GPU."""

import itertools
import math

from toolkit.config.base import BaseConfig, asked_ranks
from toolkit.config.learning_groups import LayerSettings
from toolkit.errors import InputError
from toolkit.memory_limit import require_memory
from toolkit.spaces import Spaces, choice_counts
from toolkit.spaces.joint import STATE, TeamSpaces

MOST_WEIGHTS = 1_000_000_000
# A batch holds each observation twice, and is copied for the workers, the buffer and the epoch.
_COPIES_OF_A_BATCH = 4
_BYTES_A_WEIGHT = 32  # with its gradient, the optimiser's averages, and a checkpoint's copies
_BYTES_A_PROCESS, _BYTES_AN_ENV = 50 << 20, 4 << 10
_SMALL_PASS = 2**22  # multiplications, for a minibatch through one tower


def require_room(config: BaseConfig, spaces: Spaces, steps_as_one: bool = False) -> None:
    frames, weights = config.envs * config.steps, _weights(config, spaces)
    if weights > MOST_WEIGHTS:
        raise InputError(
            f"The network would have about {weights:,} weights, and {MOST_WEIGHTS:,} is the most. Lower "
            "--hidden, --head-hidden, --core-size or --core-layers, or the size of the observation."
        )
    processes = (asked_ranks(config) or 1) * (1 + (getattr(config, "workers", None) or 0))
    minibatch = getattr(config, "minibatch", 0) if hasattr(config, "replay_size") else 0
    needs = {
        f"Batches of {frames:,} frames": (
            _COPIES_OF_A_BATCH * frames * spaces.frame_bytes,
            "--envs, --steps or --frame-size" if spaces.has_images else "--envs or --steps",
        ),
        f"Minibatches of {minibatch:,} frames": (
            minibatch * (spaces.frame_bytes + 16 * _widths(config)),
            "--minibatch",
        ),
        f"{weights:,} weights": (_BYTES_A_WEIGHT * weights, "--hidden or --core-size"),
        f"{config.envs:,} envs": (0 if steps_as_one else _BYTES_AN_ENV * config.envs, "--envs"),
        f"{processes:,} processes": (_BYTES_A_PROCESS * processes, "--workers or --ranks"),
    }
    if isinstance(spaces, TeamSpaces) and getattr(config, "critic", None) == "central":
        # Each agent's row holds the env's state, or else what all the agents observe.
        state = [leaf for leaf in spaces.leaves if leaf.path[:2] == STATE]
        shown = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in state or spaces.leaves)
        needs[f"Central critics' inputs for {len(spaces.agents):,} agents"] = (
            _COPIES_OF_A_BATCH * frames * len(spaces.agents) * shown,
            "--envs or --steps, or use --critic local",
        )
    for what, (needed, flags) in needs.items():
        require_memory(needed, what, f"Lower {flags}")


def is_small_work(config: BaseConfig, spaces: Spaces) -> bool:
    """Whether a CPU is known to beat a GPU, which spends longer on starting kernels than on sums."""
    is_own = getattr(config, "encoder", None) or _has_own_network(config)
    if is_own or not hasattr(config, "hidden") or getattr(config, "collector", None) == "device":
        return False
    rows = min(
        getattr(config, "minibatch", math.inf), getattr(config, "replay_size", config.envs * config.steps)
    )
    return not spaces.has_images and rows * _weights(config, spaces) < _SMALL_PASS


def _has_own_network(config: BaseConfig) -> bool:
    return getattr(config, "network", "towers") not in ("towers", "siamese")


def _hidden(config: BaseConfig) -> list[int]:
    widths = getattr(config, "hidden", ())
    return list(widths) if isinstance(widths, tuple | list) else []


def _widths(config: BaseConfig) -> int:
    return sum(_hidden(config))


def _weights(config: BaseConfig, spaces: Spaces) -> int:
    """Of one tower, roughly. Convolutions leave about an eighth of an image."""
    sizes = {"vector": lambda leaf: math.prod(leaf.shape), "image": lambda leaf: math.prod(leaf.shape) // 8}
    inputs = sum(sizes.get(x.kind, lambda leaf: sum(choice_counts(leaf.space)))(x) for x in spaces.leaves)
    widths, gates = [inputs, *_hidden(config)], 0
    if isinstance(config, LayerSettings):
        if _has_own_network(config):
            return 0
        if config.encoder:
            del widths[0]
        if config.core != "mlp":
            widths.append(config.core_size)
            gates = 8 * config.core_size**2 * config.core_layers
        widths += getattr(config, "head_hidden", ())
    return gates + sum(a * b for a, b in itertools.pairwise([*widths, spaces.output_width]))
