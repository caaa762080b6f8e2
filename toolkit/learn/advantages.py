"""Preparing a batch for TorchRL's advantage estimators."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.objectives.value.functional import generalized_advantage_estimate, reward2go

from toolkit.errors import InputError
from toolkit.models import ActorCritic, TensorDictAgent
from toolkit.parallel import Ranks

_MOST_IMPORTANCE = 4
_MOST_NUMBERS_AT_ONCE = 2**21


@torch.no_grad()
def add_values(model: ActorCritic | TensorDictAgent, batch: TensorDict, critic: Any = None) -> TensorDict:
    """A copy of `batch` with scaled rewards, and the values before and after each step.

    It is ready for `GAE(value_network=None)`. Where an episode was cut, the next value is that of its real
    final observation. `current_log_prob` is the density that the model now gives each stored action,
    and `current_distribution` is what `KLPENPPOLoss` measures from.

    A `TensorDictAgent` needs its `critic`, a module that writes `state_value`, unless the policy writes that.
    Its copy also has standardised observations, and so is what its loss must get.
    """
    if isinstance(model, TensorDictAgent):
        return _with_own_critic(model, batch, model.policy if critic is None else critic)
    batch = batch.copy()
    after = batch["next"]
    # A next value is the value of the step after, except at the end of a row or of a cut episode.
    unseen = after["truncated"].squeeze(-1).clone()
    unseen[:, -1] = True
    # A graph has fixed shapes, so there every step's is computed.
    where = None if torch.compiler.is_compiling() else unseen.nonzero(as_tuple=True)
    keys = (key for key in model.input_keys if key != "is_init")
    last = {key: after[key][where] if where else after[key].flatten(0, 1) for key in keys}
    outputs, values, last_values = _forward_both(model, batch, last)
    batch["state_value"] = values
    distribution = model.distribution(outputs)
    batch["current_log_prob"] = distribution.log_prob(batch["action"])
    batch["current_distribution"] = distribution.packed()
    following = torch.cat([values[:, 1:], values[:, :1]], 1)
    if where:
        after["state_value"] = following.index_put_(where, last_values)
    else:
        after["state_value"] = last_values.view_as(values).where(unseen.unsqueeze(-1), following)
    after["reward"] = model.scale_rewards(after["reward"])
    return batch


def _with_own_critic(agent: TensorDictAgent, batch: TensorDict, critic: Any) -> TensorDict:
    if "state_value" not in critic.out_keys:
        raise InputError("add_values needs a module that writes state_value. Pass yours as critic=.")
    batch = agent.normalized(batch)
    after = batch["next"]
    following = after.copy().set("is_init", torch.zeros_like(batch["is_init"]))
    # One step at a time, so that a recurrent module goes on from each step's stored state.
    for side, inputs in ((batch, batch), (after, following)):
        side["state_value"] = critic(inputs.reshape(-1).copy())["state_value"].reshape(*batch.shape, 1)
    if "action_log_prob" in batch and hasattr(agent.policy, "get_dist"):
        steps = batch.reshape(-1).copy()
        batch["current_log_prob"] = (
            agent.policy.get_dist(steps).log_prob(steps["action"]).reshape(batch.shape)
        )
    after["reward"] = agent.scale_rewards(after["reward"])
    return batch


def _forward_both(model: ActorCritic, batch: TensorDict, more: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """The outputs and values of `batch`, and the values of the single steps in `more`."""
    if model.is_recurrent:
        return *model(batch), model(more)[1]
    # In one call, because a small network's time is in the call and not in the rows.
    outputs, values = _in_parts(
        model, {key: torch.cat([batch[key].flatten(0, 1), more[key]]) for key in more}
    )
    count, shape = batch.numel(), batch.shape
    return outputs[:count].unflatten(0, shape), values[:count].unflatten(0, shape), values[count:]


def _in_parts(model: ActorCritic, rows: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """On a CPU, a whole batch of images as floats is slow to allocate, and leaves the cache."""
    parts = math.ceil(sum(x.numel() for x in rows.values() if x.is_cpu) / _MOST_NUMBERS_AT_ONCE)
    if parts <= 1:
        return tuple(model(rows))
    pieces = zip(*(x.chunk(parts) for x in rows.values()), strict=True)
    results = [model(dict(zip(rows, piece, strict=True))) for piece in pieces]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def gae_despite_lag(batch: TensorDict, gamma: float, gae_lambda: float) -> TensorDict:
    """In place of `GAE`, for a batch from `add_values` that older weights played.

    `action_log_prob` becomes the present policy's, so that PPO clips around that. With discrete actions, the
    advantages and value targets follow V-trace. Multiply the advantages by `importance` at the end.
    """
    after, values = batch["next"], batch["state_value"]
    ratio = (batch["current_log_prob"] - batch["action_log_prob"]).exp().unsqueeze(-1)
    # Traces cut at 1 save frames with discrete actions, and with Gaussian ones they cost score.
    trace = torch.ones_like(ratio) if batch["action"].is_floating_point() else ratio.clamp(max=1)
    # TorchRL's V-trace has no lambda. What follows a step counts as far as the next action is still likely.
    lambdas = gae_lambda * trace.roll(-1, 1)
    signals = (after["reward"], after["done"], after["terminated"])
    advantage, _ = generalized_advantage_estimate(gamma, lambdas, values, after["state_value"], *signals)
    corrected = {"advantage": advantage, "value_target": values + trace * advantage}
    corrected |= {
        "importance": ratio.clamp(max=_MOST_IMPORTANCE),
        "action_log_prob": batch["current_log_prob"],
    }
    return batch.update(corrected)


def returns_to_go(rewards: Tensor, done: Tensor, gamma: float) -> Tensor:
    """Each step's discounted rewards from there to its episode's end. Both are (envs, steps, 1)."""
    # TorchRL's `reward2go` takes the logarithm of gamma, in float32.
    return reward2go(rewards, done, gamma) if gamma > 1e-7 else rewards.clone()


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
    return float(explained_share(batch))


def explained_share(batch: TensorDict) -> Tensor:
    played = batch.get(("collector", "mask"), None)
    targets = batch["value_target"].flatten()
    both = torch.stack([targets - batch["state_value"].flatten(), targets])
    counts = torch.ones_like(targets) if played is None else played.flatten().float()
    offsets = both - (both * counts).sum(1, keepdim=True) / counts.sum()
    missed, spread = (offsets.square() * counts).sum(1) / counts.sum()
    return 1 - missed / (spread + 1e-12)
