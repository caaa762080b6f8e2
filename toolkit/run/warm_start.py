"""`--init-from`."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from toolkit.config.fields import flag
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.models import ActorCritic, Agent, TensorDictAgent
from toolkit.models.architecture import action_scale
from toolkit.models.networks.layers import weighted_layers
from toolkit.models.networks.towers import Towers
from toolkit.run.loading import restore_transforms, stored_model
from toolkit.store.checkpoint import Checkpoint
from toolkit.store.folder import open_checkpoint

_CRITICS = "qvalue_network_params."


def warm_start(model: Agent, run: str, env: EnvSource, report: bool) -> None:
    """Copy each layer of `run`'s network whose name and shapes match, and say which did and did not."""
    checkpoint = open_checkpoint(run)
    try:
        restore_transforms(env, checkpoint)
    except InputError:
        notice(f"warning: {run} saved the state of transforms that this env lacks, so that is not loaded.")
    theirs = checkpoint["model_state_dict"]
    if isinstance(model, TensorDictAgent) and checkpoint["model"]["kind"] == "actor-critic":
        _take_policy(
            cast(ActorCritic, stored_model(checkpoint, run, "cpu", {}, trust_code=False)), model, run
        )
        if report:
            notice(f"Loaded from {run}: its policy. The critics start afresh.")
        return
    if isinstance(model, ActorCritic) and checkpoint["model"]["kind"] in ("actor-critic", "team"):
        _require_same_scales(model, checkpoint["model"]["architecture"], run)
    if isinstance(model, TensorDictAgent):
        _require_same_layer_norm(model, checkpoint["model"], run)
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in model.state_dict().items():
        layers[name.rpartition(".")[0] or name][name] = tensor
    # Whole layers only: a bias without its weight, or a count without its mean, would do harm.
    loaded = [
        layer
        for layer, tensors in layers.items()
        if all(name in theirs and theirs[name].shape == tensor.shape for name, tensor in tensors.items())
    ]
    if not loaded:
        raise InputError(f"No layer of {run} fits this network. Use the same network flags as that run.")
    model.load_state_dict({name: theirs[name] for layer in loaded for name in layers[layer]}, strict=False)
    unused = dict.fromkeys(name.rpartition(".")[0] or name for name in theirs)
    lists = {
        f"Loaded from {run}": loaded,
        "Not loaded, as it has no such layer of this shape": [
            layer for layer in layers if layer not in loaded
        ],
        "Unused, as this network has no such layer": [layer for layer in unused if layer not in layers],
    }
    if report:
        notice("\n".join(f"{title}: {', '.join(names)}" for title, names in lists.items() if names))
        if isinstance(model, TensorDictAgent) and not _critics_of(checkpoint):
            notice("What only the loss holds, such as a critic of sac, td3 or csac, starts afresh.")


def take_critics(loss: Any, run: str, report: bool) -> None:
    """Those that `iql` learnt from a log, if all of them fit."""
    if not (theirs := _critics_of(open_checkpoint(run))):
        return
    ours = {
        k: v
        for k, v in (loss.state_dict() if loss else {}).items()
        if k.startswith(_CRITICS) and isinstance(v, Tensor)
    }
    if fits := {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}:
        for name, tensor in ours.items():
            tensor.detach().copy_(theirs[name])
    if report:
        notice(f"Its critics {'are loaded too' if fits else 'do not fit, so these start afresh'}.")


def _critics_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    loss = checkpoint["tracked"].get("loss", {})
    if not any(str(name).startswith("value_network_params.") for name in loss):
        return {}
    return {name: own for name, own in loss.items() if name.startswith(_CRITICS) and isinstance(own, Tensor)}


def _require_same_layer_norm(agent: TensorDictAgent, theirs: Mapping[str, Any], run: str) -> None:
    had, has = (own.get("arguments", {}).get("layer_norm", False) for own in (theirs, agent.describe()))
    if had != has:
        fix = "Use its recipe, with --layer-norm" if had else "Add --no-layer-norm"
        raise InputError(
            f"The policy of {run} has {'a' if had else 'no'} layer norm, so its weights would act otherwise "
            f"here. {fix}, or leave out --init-from."
        )


def _require_same_scales(model: ActorCritic, theirs: Mapping[str, Any], run: str) -> None:
    near_as_they_are = dataclasses.replace(model.architecture, scale_near_bounds=False)
    used = {
        "scale_actions": model.scales_actions,
        "scale_near_bounds": not model.action_reach.cpu().equal(
            action_scale(model.spaces, near_as_they_are)[1]
        ),
        "scale_images": any(getattr(part, "span", None) is not None for part in model.modules()),
    }
    for name in (name for name, is_used in used.items() if is_used and not theirs[name]):
        raise InputError(
            f"{run} was trained with {flag('no_' + name)}, and would act otherwise. Add that flag."
        )


@torch.no_grad()
def _take_policy(source: ActorCritic, agent: TensorDictAgent, run: str) -> None:
    """`agent` then takes the greedy actions that `source` takes. Their layers are paired in order."""
    network, shape, spaces = source.network, source.architecture, source.spaces
    if not isinstance(network, Towers) or shape.encoder or not agent.spaces.fits(spaces):
        raise InputError(
            f"{run} has other spaces, or not the built-in network, so this cannot start from it."
        )
    if source.is_recurrent or agent.front.has_layers:
        raise InputError("A core or an encoder lies elsewhere in an off-policy agent. Leave out --init-from.")
    if spaces.continuous and not (shape.squash_mean and shape.scale_actions):
        raise InputError(f"To start from {run} here, it must be trained with --squash-mean, as bc is.")
    theirs = [network.encoder, network.trunk, network.actor]
    statistics = source.normalizer.moments.state_dict()
    has_same_statistics = statistics.keys() == agent.normalizer.moments.state_dict().keys()
    if _outline(*theirs) != _outline(agent.policy) or not has_same_statistics:
        flags = [
            "--hidden",
            *map(str, [*shape.hidden, *shape.head_hidden]),
            "--activation",
            *shape.activation,
        ]
        for name in ("normalize", "normalize_images", "layer_norm"):
            flags.append(flag(name if getattr(shape, name) else f"no_{name}"))
        raise InputError(f"The policy of {run} does not fit this one. Use {' '.join(flags)}.")
    *their_layers, their_last = weighted_layers(*theirs)
    *our_layers, last = weighted_layers(agent.policy)
    for own, other in zip(our_layers, their_layers, strict=True):
        own.load_state_dict(other.state_dict())
    # A Gaussian's log std comes after its means, and a duelling head's value before its advantages.
    count = spaces.output_width
    rows = slice(count) if spaces.continuous else slice(-count, None)
    last.weight.zero_()[rows] = their_last.weight
    last.bias.zero_()[rows] = their_last.bias
    if source.log_std is not None and len(last.bias) == 2 * count:
        last.bias[count:] = source.log_std * shape.log_std_scale
    agent.normalizer.moments.load_state_dict(statistics)


def _outline(*modules: nn.Module | None) -> list[object]:
    """The kind and shape of each layer before the last linear one."""
    found: list[object] = []
    last = weighted_layers(*modules)[-1:]
    for layer in (part for module in modules if module is not None for part in module.modules()):
        if layer in last:
            break
        if type(layer).__module__.startswith("torch.nn") and not isinstance(
            layer, nn.Sequential | nn.ModuleList
        ):
            found.append((type(layer), [weight.shape for weight in layer.parameters()]))
    return found if last else [None]
