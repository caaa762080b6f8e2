"""Preparing a batch for TorchRL's advantage estimators."""

import torch
from tensordict import TensorDict
from torch import Tensor

from toolkit.models import ActorCritic
from toolkit.parallel import Ranks


@torch.no_grad()
def add_values(model: ActorCritic, batch: TensorDict) -> TensorDict:
    """A copy of `batch` with scaled rewards, and the values before and after each step.

    It is ready for `GAE(value_network=None)`. Where an episode was cut, the next value is that of its real
    final observation. `current_log_prob` is the density that the model now gives each stored action.
    """
    batch = batch.copy()
    outputs, values = model(batch)
    # A next value is the value of the step after, except at the end of a row or of a cut episode.
    next_values, unseen = values.roll(-1, dims=1), batch["next", "truncated"].squeeze(-1).clone()
    unseen[:, -1] = True
    where = unseen.nonzero(as_tuple=True)
    inputs = {key: batch["next", key][where] for key in model.input_keys if key != "is_init"}
    next_values[where] = model(inputs)[1]
    batch["state_value"], batch["next", "state_value"] = values, next_values
    batch["current_log_prob"] = model.distribution(outputs).log_prob(batch["action"])
    batch["next", "reward"] = model.scale_rewards(batch["next", "reward"])
    return batch


def standardize(values: Tensor, ranks: Ranks | None = None, where: Tensor | None = None) -> Tensor:
    """Zero mean and unit variance, over all ranks, counting only the steps `where`. One value becomes 0."""
    precise = values.double()
    counted = precise if where is None else precise[where]
    sums = torch.stack([counted.sum(), counted.square().sum(), counted.new_full((), counted.numel())])
    total, squares, count = ranks.sum(sums) if ranks else sums
    mean = total / count
    std = (squares / count - mean.square()).clamp_min(0).sqrt()
    return ((precise - mean) / (std + 1e-8)).to(values.dtype)


def explained_variance(batch: TensorDict) -> float:
    """1 if the critic predicted its targets exactly, and 0 if it did no better than a constant."""
    played = batch.get(("collector", "mask"), ...)
    targets = batch["value_target"][played]
    missed = (targets - batch["state_value"][played]).var(correction=0)
    return float(1 - missed / (targets.var(correction=0) + 1e-12))
