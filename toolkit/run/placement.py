"""How many ranks a run has, and on which device each works."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from toolkit.config.base import BaseConfig, asked_ranks
from toolkit.config.fields import settings_of
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.parallel.group import Group
from toolkit.run.limits import is_small_work
from toolkit.spaces import Spaces


def make_group(config: BaseConfig) -> Group:
    """`ranks = None` means one for each GPU, if the device is left open."""
    cards = torch.cuda.device_count() if config.device in ("auto", "cuda") else 0
    group = Group(asked_ranks(config) or max(1, cards), config.env_timeout)
    if group.ranks.size > 1 and "ranks" not in settings_of(type(config)):
        raise InputError(f"{config.recipe} has one learner, so it cannot run under torchrun.")
    return group


def own_device(config: BaseConfig, best: torch.device, spaces: Spaces, group: Group) -> torch.device:
    is_free_to_choose = config.device == "auto" and best.type == "cuda" and group.ranks.size == 1
    if is_free_to_choose and is_small_work(config, spaces):
        notice("This network is small, so the CPU is faster than the GPU. --device cuda overrides that.")
        best = torch.device("cpu")
    return group.own_device(best, config.device)


def join_ranks(
    group: Group, train: Callable[[Any], Any] | None, config: BaseConfig, env: EnvSource, device: torch.device
) -> None:
    group.join(functools.partial(_train_as_other_rank, train, env) if train else None, config, device)


def _train_as_other_rank(train: Callable[[Any], Any], env: EnvSource, config: BaseConfig) -> None:
    env.register_here()
    train(config)
