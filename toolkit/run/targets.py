"""Target networks, which a TorchRL loss copies when it is built, and so before any weights are loaded."""

from collections.abc import Iterable
from typing import Any

from torchrl.objectives import LossModule


def copy_to_targets(parts: Iterable[Any]) -> None:
    for loss in (part for part in parts if isinstance(part, LossModule)):
        children = dict(loss.named_children())
        for name, target in children.items():
            if (
                name.startswith("target_")
                and (source := children.get(name.removeprefix("target_"))) is not None
            ):
                target.data.update_(source.data)
