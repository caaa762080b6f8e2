"""Giving an `ActorCritic`'s policy to an off-policy recipe's, whose layers have other names."""

from typing import Any

import torch
from torch import nn

from toolkit.errors import InputError
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.encoders import Encoder
from toolkit.models.normalizer import RunningMoments
from toolkit.models.tensordict_agent import TensorDictAgent
from toolkit.models.towers import Towers


def layers_of(*modules: nn.Module | None) -> list[Any]:
    found = (part for module in modules if module is not None for part in module.modules())
    return [part for part in found if isinstance(part, nn.Linear | nn.Conv2d)]


@torch.no_grad()
def hand_over(source: ActorCritic, agent: TensorDictAgent, run: str) -> None:
    """`agent` then takes the greedy actions that `source` takes."""
    network, shape, spaces = source.network, source.architecture, source.spaces
    if not (
        isinstance(network, Towers) and isinstance(network.encoder, Encoder) and agent.spaces.fits(spaces)
    ):
        raise InputError(
            f"{run} has other spaces, or not the built-in network, so this cannot start from it."
        )
    *theirs, their_last = layers_of(network.encoder, network.trunk, network.actor)
    *ours, last = layers_of(agent.policy) or [their_last]
    moments, widths = network.encoder.moments, [*shape.hidden, *shape.head_hidden]
    lacks = {
        "--activation relu": set(shape.activation) != {"relu"},
        "--core mlp": source.is_recurrent,
        "--no-normalize-images": shape.normalize_images and spaces.has_images,
        "--squash-mean": spaces.continuous and not (shape.squash_mean and shape.scale_actions),
    }
    if missing := [flag for flag, is_missing in lacks.items() if is_missing]:
        raise InputError(f"To start from {run} here, it must be trained with {' '.join(missing)}, as bc is.")
    is_alike = [x.weight.shape for x in ours] == [x.weight.shape for x in theirs]
    has_norms = any(isinstance(part, nn.LayerNorm) for part in agent.policy.modules())
    if (
        has_norms
        or not is_alike
        or (moments is None) != (agent.standardizer is None or not agent.standardizer.moments)
    ):
        flags = f"--hidden {' '.join(map(str, widths))} --{'no-' * (moments is None)}normalize"
        raise InputError(f"The policy of {run} does not fit this one. Use {flags}, with no layer norm in it.")
    for own, other in zip(ours, theirs, strict=True):
        own.load_state_dict(other.state_dict())
    # A Gaussian's log std comes after its means, and a duelling head's value before its advantages.
    count = spaces.output_width
    rows = slice(count) if spaces.continuous else slice(-count, None)
    last.weight.zero_()[rows], last.bias.zero_()[rows] = their_last.weight, their_last.bias
    if source.log_std is not None and len(last.bias) == 2 * count:
        last.bias[count:] = source.log_std * shape.log_std_scale
    if moments is not None and agent.standardizer is not None:
        _split(moments, list(agent.standardizer.moments))  # type: ignore[arg-type]


def _split(whole: RunningMoments, parts: list[RunningMoments]) -> None:
    start = 0
    for part in parts:
        columns = slice(start, start := start + len(part.mean))
        part.load_state_dict({k: v[columns] if v.ndim else v for k, v in whole.state_dict().items()})
