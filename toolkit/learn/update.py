"""A recipe's own update step, compiled where that gives the same result."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from toolkit.config.base import BaseConfig
from toolkit.graphs import Mode, compiled, has_bfloat16, name_tensors
from toolkit.learn.idle import IdleWeights
from toolkit.learn.off_policy import OffPolicyConfig
from toolkit.learn.optimizers import Optimizers
from toolkit.parallel import Ranks

# From here on, the time saved repays a cold compile. A count, not a clock or the cache's state, decides,
# so the same config always takes the same path and gives the same weights.
_UPDATES_WORTH_COMPILING = {"cpu": 1_200, "cuda": 7_000}
_STEPS_TO_GET_A_GRADIENT = 100  # a step may train a network only at times
Layout = tuple[tuple[Any, ...], int]  # a batch's keys, and how many dimensions it has
Minibatch = tuple[Layout, Sequence[Tensor]]


class Labels(NamedTuple):
    """Of a step's tensors: its metrics side by side, the entries that it wrote, and any gradients as one."""

    names: tuple[str, ...]
    written: tuple[Any, ...]
    with_gradient: tuple[int, ...]  # places among the parameters


Outcome = tuple[Labels, Sequence[Tensor]]


class Update:
    """Runs `step(batch)`, which computes a loss, calls `backward` here, and steps `optimizers`.

    `step` is plain PyTorch, and returns what to log: a TensorDict or dict of tensors. It is compiled as
    `config.compile` says, or runs eagerly with a notice that gives the reason. `updates` is about how many
    steps the run will take, for `auto`; an `OffPolicyConfig` implies it. Each step begins with no gradients.
    """

    def __init__(
        self,
        step: Callable[[TensorDict], Any],
        config: BaseConfig,
        *,
        optimizers: Sequence[Optimizer],
        updates: int = 0,
        ranks: Ranks | None = None,
    ) -> None:
        self._step, self._ranks = step, ranks or Ranks()
        optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        self._optimizers = Optimizers(optimizers)
        if not updates and isinstance(config, OffPolicyConfig):
            updates = int(config.frames * config.replay_ratio / config.minibatch / self._ranks.size)
        precision = config.precision if isinstance(config, OffPolicyConfig) else "float32"
        counted = {"on": math.inf, "off": 0, "auto": updates}[config.compile]
        mode = Mode(
            compiles_on={kind for kind, least in _UPDATES_WORTH_COMPILING.items() if counted >= least},
            captures=config.cuda_graphs,
            bfloat16=precision == "bfloat16" or (precision == "auto" and has_bfloat16()),
            traces=counted >= min(_UPDATES_WORTH_COMPILING.values()),
        )
        self._may_be_traced = mode.traces or mode.captures
        peers = self._ranks if self._ranks.size > 1 else None
        self._compiled = compiled(self._run, mode, subject="The update", optimizers=optimizers, peers=peers)
        self._history = self._compiled.history
        self._idle = IdleWeights(self._ranks, _STEPS_TO_GET_A_GRADIENT, functools.partial(name_tensors, step))

    @property
    def compiled(self) -> bool:
        """Whether steps are running as a compiled graph."""
        return self._compiled.is_compiled

    def __call__(self, batch: TensorDict, minibatch: int | None = None) -> dict[str, float]:
        """Step once on `batch`, or once on each `minibatch` frames of it in turn. Returns mean metrics.

        Entries that the step sets in its batch, such as `td_error`, are set in `batch`.
        """
        outcomes = self._take_all(split(dict(batch.items(True, True)), batch.shape, minibatch))
        written = {labels.written for labels, _ in outcomes}
        if len(written) == 1:
            for index, key in enumerate(written.pop(), 1):
                parts = [tensors[index] for _, tensors in outcomes]
                batch.set(key, parts[0] if len(parts) == 1 else torch.cat(parts))
        return self._metrics(outcomes)

    def backward(self, loss: Tensor) -> None:
        """In place of `loss.backward()`: add its gradient, averaged over ranks, to what is optimised.

        It may be called several times in a step.
        """
        parameters = [parameter for parameter in self._optimizers.parameters() if parameter.requires_grad]
        if not self._optimizers.parameters():
            raise ValueError("update.backward needs weights to train. Give their optimiser in optimizers=.")
        found = zip(parameters, self._gradients(loss, parameters), strict=True)
        pairs = [(parameter, gradient) for parameter, gradient in found if gradient is not None]
        if self._ranks.size > 1 and pairs:
            flat = self._across_ranks(torch.cat([gradient.flatten() for _, gradient in pairs]))
            pieces = flat.split([parameter.numel() for parameter, _ in pairs])
            pairs = [
                (p, piece.view(p.shape).to(p.dtype)) for (p, _), piece in zip(pairs, pieces, strict=True)
            ]
        for parameter, gradient in pairs:
            # A copy, as in `Tensor.backward`: two parameters may be given one tensor, or an expanded one.
            own = parameter.grad
            parameter.grad = torch.empty_like(parameter).copy_(gradient) if own is None else own + gradient

    def state_dict(self) -> dict[str, Any]:
        """The optimisers' state, in the layout of one `torch.optim` optimiser with all their groups."""
        return self._optimizers.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizers.load_state_dict(state)
        self._compiled.forget()

    def _take_all(self, minibatches: Iterable[Minibatch]) -> list[Outcome]:
        self._compiled.refresh()
        outcomes: list[Outcome] = []
        with torch.no_grad():
            for layout, columns in minibatches:
                labels, tensors = self._compiled(layout, columns)
                outcomes.append((labels, tensors[: 1 + len(labels.written)]))
                if not self._idle.is_settled:
                    self._idle.after_step(self._compiled.is_traced)
            if outcomes and labels.with_gradient and self._compiled.is_traced:
                self._leave_gradients(labels.with_gradient, tensors[-1])
        return outcomes

    def _leave_gradients(self, places: Sequence[int], flat: Tensor) -> None:
        """As an eager step does, because the loop may read them or step an optimiser along them."""
        everything = self._optimizers.parameters()
        parameters = [everything[place] for place in places]
        for parameter, piece in zip(parameters, flat[0].split([p.numel() for p in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))

    def _gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        gradients: Sequence[Tensor | None] = [None] * len(parameters)
        if loss.requires_grad and parameters:
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        self._idle.note(parameters, gradients)
        return gradients

    def _across_ranks(self, gradient: Tensor, weight: Tensor | None = None) -> Tensor:
        return gradient if self._ranks.size == 1 else self._compiled.across_peers(gradient, weight)

    def _run(self, layout: Layout, *columns: Tensor) -> Outcome:
        keys, dimensions = layout
        batch = TensorDict(dict(zip(keys, columns, strict=True)), columns[0].shape[:dimensions])
        given, parameters = dict(batch.items(True, True)), self._optimizers.parameters()
        for parameter in parameters:
            parameter.grad = None
        with torch.enable_grad(), self._idle.during_step(parameters):
            result = self._step(batch)
        device = columns[0].device
        metrics = _scalars({"loss": result} if isinstance(result, Tensor) else result, device)
        written = {key: new.detach() for key, new in batch.items(True, True) if new is not given.get(key)}
        stacked = torch.stack(list(metrics.values())) if metrics else torch.zeros(0, device=device)
        left = {i: p.grad for i, p in enumerate(parameters) if self._may_be_traced and p.grad is not None}
        flat = [gradient.to_dense().to(device).reshape(1, -1) for gradient in left.values()]
        tensors = [stacked, *written.values(), *([torch.cat(flat, 1)] if flat else [])]
        return Labels(tuple(metrics), tuple(written), tuple(left)), tensors

    def _metrics(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        rows: dict[tuple[str, ...], list[Tensor]] = {}  # an eager step may not return the same each time
        for labels, tensors in outcomes:
            rows.setdefault(labels.names, []).append(tensors[0])
        metrics: dict[str, float] = {}
        for names, own in sorted(rows.items(), key=lambda pair: len(pair[1])):
            means = self._ranks.mean(own[0] if len(own) == 1 else torch.stack(own).mean(0))
            metrics.update(zip(names, means.tolist(), strict=True))
        if not math.isfinite(
            sum(mean for name, mean in metrics.items() if name.startswith(("loss", "grad_")))
        ):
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
