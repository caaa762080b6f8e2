"""`--precision`: the networks' products may run in bfloat16. Weights, their steps and the loss never do.

The network and the processor decide `auto`, and not a clock, so that a run repeats.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

from toolkit.config.base import BaseConfig
from toolkit.config.bases import OffPolicyConfig
from toolkit.config.learning_groups import PrecisionSettings
from toolkit.graphs import Mode, has_bfloat16
from toolkit.models import Agent
from toolkit.models.networks.encoders import Convolutions

_LEAST_FILTER_WEIGHTS_TO_ROUND = 50_000  # the Nature CNN has 78,000; no gain is known for smaller stacks

Step = Callable[[TensorDict], Any]


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def runs_in_bfloat16(precision: str, model: Agent) -> bool:
    """For a `Learner`."""
    if precision != "auto":
        return precision != "float32"
    stacks = [part for part in model.modules() if isinstance(part, Convolutions)]
    weights = sum(own.numel() for stack in stacks for own in stack.parameters())
    return weights >= _LEAST_FILTER_WEIGHTS_TO_ROUND and model.device.type == "cpu" and has_bfloat16()


def for_own_step(step: Step, config: BaseConfig, mode: Mode) -> tuple[Step, Mode]:
    """The CPU's kernels round large products themselves. Where they do not run, autocast does."""
    precision = config.precision if isinstance(config, PrecisionSettings) else "float32"
    if precision == "float32":
        return step, mode
    if precision == "auto":
        return step, mode._replace(bfloat16=isinstance(config, OffPolicyConfig) and has_bfloat16())
    uses_kernels = "cpu" in mode.compiles_on

    @functools.wraps(step)
    def rounded(batch: TensorDict) -> Any:
        device = next(iter(batch.values(True, True))).device
        with autocast(device, not (uses_kernels and device.type == "cpu")):
            return step(batch)

    return rounded, mode._replace(bfloat16=True)
