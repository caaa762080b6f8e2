"""Setting `torch.optim` optimisers up so that their steps can be traced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_READS_NO_VALUE = {"capturable": True, "fused": False, "foreach": False}


class Traceable:
    """The function that steps these optimisers must begin by clearing their gradients."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._rates: list[tuple[dict[str, Any], Tensor]] = []

    @property
    def rates(self) -> list[Tensor]:
        return [rate for _, rate in self._rates]

    def gradient_slots(self) -> set[tuple[int, Any]]:
        return {(id(parameter), "grad") for group in self._groups() for parameter in group["params"]}

    def rate_slots(self) -> set[tuple[int, Any]]:
        return {(id(group), "lr") for group, _ in self._rates}

    def copy_rates(self) -> None:
        """Schedulers set Python numbers, so a graph reads copies of them."""
        groups = [g for g in self._groups() if g["params"] and isinstance(g.get("lr"), int | float)]
        self._rates = [(group, group["params"][0].new_full((), group["lr"])) for group in groups]

    def read_rates(self) -> None:
        for group, rate in self._rates:
            rate.fill_(group["lr"])

    def place_counts(self, for_a_graph: bool) -> None:
        """A graph needs each count of steps beside its weight. An eager step would wait to read it there."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                is_beside = for_a_graph or group.get("capturable") or group.get("fused")
                for parameter in group["params"]:
                    count = optimizer.state.get(parameter, {}).get("step")
                    if isinstance(count, Tensor) and parameter.is_cuda and count.is_cuda != bool(is_beside):
                        count.data = count.to(parameter.device if is_beside else "cpu")

    def clear_gradients(self) -> None:
        """A graph keeps its gradients to itself, so those that are left would be of an earlier batch."""
        for group in self._groups():
            for parameter in group["params"]:
                parameter.grad = None

    @contextmanager
    def tracing(self) -> Iterator[None]:
        before = [(group, dict(group)) for group in self._groups()]
        try:
            for group in self._groups():
                group.update({name: value for name, value in _READS_NO_VALUE.items() if name in group})
            for group, rate in self._rates:
                group["lr"] = rate
            yield
        finally:
            for group, values in before:
                group.update(values)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]
