"""Leaving out the checks of torch and TorchRL that read a tensor's value."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torchrl.modules.distributions.utils import has_analytic_entropy
from torchrl.objectives import PPOLoss

_SAMPLED_ENTROPY = PPOLoss._get_entropy


def unchecked_entropy(loss: Any, distribution: Any, adv_shape: Any) -> Any:
    """For `PPOLoss._get_entropy`, which reads back whether it is finite."""
    if has_analytic_entropy(distribution):
        return distribution.entropy().unsqueeze(-1)
    return _SAMPLED_ENTROPY(loss, distribution, adv_shape)


def unchecked_distributions() -> AbstractContextManager[Any]:
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False, create=True)


def unchecked_losses() -> AbstractContextManager[Any]:
    return mock.patch.object(PPOLoss, "_get_entropy", unchecked_entropy)
