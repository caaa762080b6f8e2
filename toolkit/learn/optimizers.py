"""An update's `torch.optim` optimisers: saved as one, and set up so that their steps can be traced."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_HOW_IT_RUNS = ("foreach", "fused", "capturable")


class Optimizers:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        self._rates: list[tuple[dict[str, Any], Tensor]] = []

    def parameters(self) -> list[Tensor]:
        found = {id(parameter): parameter for group in self._groups() for parameter in group["params"]}
        return list(found.values())

    def state_count(self) -> int:
        """It grows at the first step, when most optimisers make their statistics."""
        return sum(len(state) for optimizer in self._optimizers for state in optimizer.state.values())

    def rate_slots(self) -> set[tuple[int, str]]:
        """Where the learning rates are that a graph takes from `read_rates`."""
        return {(id(group), "lr") for group in self._groups_with_numbers()}

    def make_traceable(self) -> None:
        self._rates = [(g, g["params"][0].new_full((), g["lr"])) for g in self._groups_with_numbers()]
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                if isinstance(state.get("step"), Tensor):  # torch leaves it on the CPU
                    state["step"] = state["step"].to(parameter.device)

    def read_rates(self) -> None:
        """Schedulers set Python numbers, so a graph reads copies of them."""
        for group, rate in self._rates:
            rate.fill_(group["lr"])

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Picks, for each optimiser, the form of its step that reads no tensor's value."""
        before = [(group, dict(group)) for group in self._groups()]
        try:
            for group in self._groups():
                form = {"capturable": True, "fused": False, "foreach": False}
                group.update({name: value for name, value in form.items() if name in group})
            for group, rate in self._rates:
                group["lr"] = rate
            yield
        finally:
            for group, values in before:
                group.update(values)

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

    def _groups_with_numbers(self) -> list[dict[str, Any]]:
        return [group for group in self._groups() if isinstance(group.get("lr"), int | float)]
