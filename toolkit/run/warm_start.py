"""`--init-from`."""

from collections import defaultdict
from typing import cast

from torch import Tensor

from toolkit.config.fields import flag
from toolkit.envs import EnvSource
from toolkit.errors import InputError, notice
from toolkit.models import ActorCritic, Agent, TensorDictAgent
from toolkit.models.handover import hand_over
from toolkit.run.folder import open_checkpoint
from toolkit.run.stored import restore_transforms, stored_model


def warm_start(model: Agent, run: str, env: EnvSource, report: bool) -> None:
    """Copy each layer of `run`'s network whose name and shapes match, and say which did and did not."""
    checkpoint = open_checkpoint(run)
    try:
        restore_transforms(env, checkpoint)
    except InputError:
        notice(f"warning: {run} saved the state of transforms that this env lacks, so that is not loaded.")
    theirs = checkpoint["model_state_dict"]
    if isinstance(model, TensorDictAgent) and "kind" not in checkpoint["model"]:
        hand_over(cast(ActorCritic, stored_model(checkpoint, "cpu", {}, trust_code=False)), model, run)
        return notice(f"Loaded from {run}: its policy. The critics start afresh.") if report else None
    if isinstance(model, ActorCritic) and "architecture" in checkpoint["model"]:
        has_scaled_images = any(getattr(part, "span", None) is not None for part in model.modules())
        for name, is_used in (("scale_actions", model.scales_actions), ("scale_images", has_scaled_images)):
            if is_used and not checkpoint["model"]["architecture"].get(name):
                raise InputError(
                    f"{run} was trained with {flag('no_' + name)}, and would act otherwise. Add that flag."
                )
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
