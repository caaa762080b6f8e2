"""An update's `torch.optim` optimisers: saved as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_HOW_IT_RUNS = ("foreach", "fused", "capturable")


class JoinedOptimizers:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(optimizers)

    def parameters(self) -> list[Tensor]:
        found = {id(parameter): parameter for group in self._groups() for parameter in group["params"]}
        return list(found.values())

    def state_dict(self) -> dict[str, Any]:
        """As if one optimiser had all the groups."""
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        for optimizer in self._optimizers:
            own, first = optimizer.state_dict(), sum(len(group["params"]) for group in joined["param_groups"])
            joined["state"] |= {first + index: state for index, state in own["state"].items()}
            joined["param_groups"] += [
                group | {"params": [first + index for index in group["params"]]}
                for group in own["param_groups"]
            ]
        return joined

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if [len(g["params"]) for g in saved["param_groups"]] != [len(g["params"]) for g in self._groups()]:
            raise RuntimeError("the optimisers had other parameters")
        remaining = iter(saved["param_groups"])
        for optimizer in self._optimizers:
            groups = []
            for own, theirs in zip(optimizer.param_groups, remaining, strict=False):
                groups.append(theirs | {name: own[name] for name in _HOW_IT_RUNS if name in own})
            rates = [group.get("lr") for group in optimizer.param_groups]
            indices = {index for group in groups for index in group["params"]}
            state = {index: own for index, own in saved["state"].items() if index in indices}
            optimizer.load_state_dict({"state": state, "param_groups": groups})
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                if isinstance(rate, Tensor):  # the recipe may hold it, to change it in place
                    group["lr"] = rate.copy_(torch.as_tensor(group["lr"]))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]
