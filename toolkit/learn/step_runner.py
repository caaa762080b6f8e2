"""Running a step of training on minibatches, as a graph where that gives the same result."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from toolkit.config.base import BaseConfig
from toolkit.graphs import Mode, compiled, name_tensors
from toolkit.learn.idle import IdleWeights
from toolkit.learn.joined_optimizers import JoinedOptimizers
from toolkit.parallel import Ranks
from toolkit.spaces import FEATURES

# From here on, the time saved repays a cold compile. A count, not a clock or the cache's state, decides,
# so the same config always takes the same path and gives the same weights.
_UPDATES_WORTH_COMPILING = {"cpu": 1_200, "cuda": 7_000}
_ONLY_FOR_THE_LOSS = (FEATURES, ("next", FEATURES))
_STEPS_TO_GET_A_GRADIENT = 100  # a step may train a network only at times
Layout = tuple[tuple[Any, ...], int]  # a batch's keys, and how many dimensions it has
Minibatch = tuple[Layout, Sequence[Tensor]]


class Labels(NamedTuple):
    """Of a step's tensors: its metrics side by side, the entries that it wrote, and any gradients as one."""

    names: tuple[str, ...]
    written: tuple[Any, ...]
    with_gradient: tuple[int, ...]  # places among the parameters


Outcome = tuple[Labels, Sequence[Tensor]]


def compile_mode(config: BaseConfig, updates: int) -> Mode:
    counted = {"on": math.inf, "off": 0, "auto": updates}[config.compile]
    return Mode(
        compiles_on={kind for kind, least in _UPDATES_WORTH_COMPILING.items() if counted >= least},
        captures=config.cuda_graphs,
        traces=counted >= min(_UPDATES_WORTH_COMPILING.values()),
    )


class StepRunner:
    """`step` may leave gradients in the parameters of `optimizers`. Each call begins with none there."""

    def __init__(
        self,
        step: Callable[[TensorDict], Any],
        mode: Mode,
        ranks: Ranks,
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        self._step, self.ranks, self.optimizers = step, ranks, JoinedOptimizers(optimizers)
        self._may_be_traced = mode.traces or mode.captures
        peers = ranks if ranks.size > 1 else None
        self.graph = compiled(self._run, mode, subject="The update", optimizers=optimizers, peers=peers)
        self.idle = IdleWeights(ranks, _STEPS_TO_GET_A_GRADIENT, functools.partial(name_tensors, step))
        self.has_stepped = False

    def __call__(self, minibatches: Iterable[Minibatch]) -> dict[str, float]:
        return self.metrics(self.take_all(minibatches))

    def take_all(self, minibatches: Iterable[Minibatch]) -> list[Outcome]:
        self.has_stepped = True
        self.graph.refresh()
        outcomes: list[Outcome] = []
        with torch.no_grad():
            for layout, columns in minibatches:
                labels, tensors = self.graph(layout, columns)
                outcomes.append((labels, tensors[: 1 + len(labels.written)]))
                if not self.idle.is_settled:
                    self.idle.after_step(self.graph.is_traced)
            if outcomes and labels.with_gradient and self.graph.is_traced:
                self._leave_gradients(labels.with_gradient, tensors[-1])
        return outcomes

    def _leave_gradients(self, places: Sequence[int], flat: Tensor) -> None:
        """As an eager step does, because the loop may read them or step an optimiser along them."""
        everything = self.optimizers.parameters()
        parameters = [everything[place] for place in places]
        for parameter, piece in zip(parameters, flat[0].split([p.numel() for p in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        gradients: Sequence[Tensor | None] = [None] * len(parameters)
        if loss.requires_grad and parameters:
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        self.idle.note(parameters, gradients)
        return gradients

    def across_ranks(self, gradient: Tensor, weight: Tensor | None = None) -> Tensor:
        return gradient if self.ranks.size == 1 else self.graph.across_peers(gradient, weight)

    def _run(self, layout: Layout, *columns: Tensor) -> Outcome:
        keys, dimensions = layout
        batch = TensorDict(dict(zip(keys, columns, strict=True)), columns[0].shape[:dimensions])
        given, parameters = dict(batch.items(True, True)), self.optimizers.parameters()
        for parameter in parameters:
            parameter.grad = None
        with torch.enable_grad(), self.idle.during_step(parameters):
            result = self._step(batch)
        device = columns[0].device
        metrics = _scalars({"loss": result} if isinstance(result, Tensor) else result, device)
        written = {}
        for key, entry in batch.items(True, True):
            if entry is not given.get(key) and key not in _ONLY_FOR_THE_LOSS:
                written[key] = entry.detach()
        stacked = torch.stack(list(metrics.values())) if metrics else torch.zeros(0, device=device)
        left = {i: p.grad for i, p in enumerate(parameters) if self._may_be_traced and p.grad is not None}
        flat = [gradient.to_dense().to(device).reshape(1, -1) for gradient in left.values()]
        tensors = [stacked, *written.values(), *([torch.cat(flat, 1)] if flat else [])]
        return Labels(tuple(metrics), tuple(written), tuple(left)), tensors

    def metrics(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        rows: dict[tuple[str, ...], list[Tensor]] = {}  # an eager step may not return the same each time
        for labels, tensors in outcomes:
            rows.setdefault(labels.names, []).append(tensors[0])
        metrics: dict[str, float] = {}
        for names, own in sorted(rows.items(), key=lambda pair: len(pair[1])):
            means = self.ranks.mean(own[0] if len(own) == 1 else torch.stack(own).mean(0))
            metrics.update(zip(names, means.tolist(), strict=True))
        losses = [mean for name, mean in metrics.items() if name.startswith(("loss", "grad_"))]
        if not math.isfinite(sum(losses)):
            raise FloatingPointError("The loss or its gradient is NaN or infinite. Try a lower --lr.")
        return metrics


def split(entries: dict[Any, Tensor], shape: torch.Size, minibatch: int | None) -> list[Minibatch]:
    layout, columns = (tuple(entries), len(shape)), [column.contiguous() for column in entries.values()]
    if not minibatch or minibatch >= shape.numel():
        return [(layout, columns)]
    size = max(1, minibatch * shape[0] // shape.numel())
    return [(layout, piece) for piece in zip(*(c.split(size) for c in columns), strict=True)]


def _scalars(result: Any, device: torch.device) -> dict[str, Tensor]:
    """The mean of each number or tensor in what a step returned."""
    if not (result is None or hasattr(result, "items")):
        raise TypeError(f"A step returns a TensorDict, a dict or None, not a {type(result).__name__}.")
    found = {}
    for name, value in () if result is None else result.items():
        if isinstance(value, Tensor):
            found[name] = value.detach().float().mean() if value.ndim else value.detach().float()
        elif isinstance(value, numbers.Real):
            found[name] = torch.full((), float(value), device=device)
        elif hasattr(value, "items"):
            found |= {f"{name}.{inner}": own for inner, own in _scalars(value, device).items()}
    return found
