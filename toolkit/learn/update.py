"""A recipe's own update step, compiled where that gives the same result."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from toolkit.config.base import BaseConfig
from toolkit.errors import notice
from toolkit.graphs.closure import Closure, Opaque
from toolkit.graphs.native import has_bfloat16
from toolkit.learn.off_policy import OffPolicyConfig
from toolkit.learn.optimizers import Optimizers
from toolkit.learn.paths import Outcome, Paths
from toolkit.parallel import Ranks

# From here on, the time saved repays a cold compile. A count, not a clock or the cache's state, decides,
# so the same config always takes the same path and gives the same weights.
_UPDATES_WORTH_COMPILING = {"cpu": 1_200, "cuda": 7_000}
_STEPS_TO_GET_A_GRADIENT = 100  # for a step with state of its own, which may train a network only at times
Minibatch = tuple[tuple[Any, ...], int, Sequence[Tensor]]  # keys, batch dimensions and columns


class Update(Opaque):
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
        self._optimizers = Optimizers([optimizers] if isinstance(optimizers, Optimizer) else optimizers)
        if not updates and isinstance(config, OffPolicyConfig):
            updates = int(config.frames * config.replay_ratio / config.minibatch / self._ranks.size)
        precision = config.precision if isinstance(config, OffPolicyConfig) else "float32"
        counted = {"on": math.inf, "off": 0, "auto": updates}[config.compile]
        self._paths = Paths(
            self._run,
            step,
            self._optimizers,
            self._mean,
            compiles_on={kind for kind, least in _UPDATES_WORTH_COMPILING.items() if counted >= least},
            captures=config.cuda_graphs,
            bfloat16=precision == "bfloat16" or (precision == "auto" and has_bfloat16()),
        )
        self._has_gradient: dict[Tensor, bool] | None = {}
        self._steps_to_wait: int | None = None
        self._names: dict[int, str] = {}

    @property
    def compiled(self) -> bool:
        """Whether steps are running as a compiled graph."""
        return self._paths.compiled

    def __call__(self, batch: TensorDict, minibatch: int | None = None) -> dict[str, float]:
        """Step once on `batch`, or once on each `minibatch` frames of it in turn. Returns mean metrics.

        Entries that the step sets in its batch, such as `td_error`, are set in `batch`.
        """
        outcomes = self._take_all(split(dict(batch.items(True, True)), batch.shape, minibatch))
        if all(outcome.written == outcomes[0].written for outcome in outcomes):
            for index, key in enumerate(outcomes[0].written, 1):
                parts = [outcome.tensors[index] for outcome in outcomes]
                batch.set(key, parts[0] if len(parts) == 1 else torch.cat(parts))
        return self._metrics(outcomes)

    def backward(self, loss: Tensor) -> None:
        """In place of `loss.backward()`: add its gradient, averaged over ranks, to what is optimised.

        It may be called several times in a step.
        """
        parameters = [parameter for parameter in self._optimizers.parameters() if parameter.requires_grad]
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
        self._paths.forget()

    def _take_all(self, minibatches: Iterable[Minibatch]) -> list[Outcome]:
        self._paths.refresh()
        take = self._paths if self._has_gradient is None else self._take_watched
        with torch.no_grad():
            return [take(*minibatch) for minibatch in minibatches]

    def _gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        gradients: Sequence[Tensor | None] = [None] * len(parameters)
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        if (known := self._has_gradient) is not None:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                known[parameter] = known.get(parameter, False) or gradient is not None
        return gradients

    def _across_ranks(self, gradient: Tensor, weight: Tensor | None = None) -> Tensor:
        return gradient if self._ranks.size == 1 else self._paths.across_ranks(gradient, weight)

    def _mean(self, gradient: Tensor, weight: Tensor | None) -> Tensor:
        return self._ranks.mean(gradient if weight is None else gradient * weight / self._ranks.mean(weight))

    def _run(self, batch: TensorDict) -> Outcome:
        given, parameters = dict(batch.items(True, True)), self._optimizers.parameters()
        for parameter in parameters:
            parameter.grad = None
            if parameter.requires_grad and self._has_gradient is not None:
                self._has_gradient.setdefault(parameter, False)
        with torch.enable_grad():
            result = self._step(batch)
        self._require_averaged(parameters)
        device = next(iter(given.values())).device
        metrics = _scalars({"loss": result} if isinstance(result, Tensor) else result, device)
        written = {key: new.detach() for key, new in batch.items(True, True) if new is not given.get(key)}
        stacked = torch.stack(list(metrics.values())) if metrics else torch.zeros(0, device=device)
        return Outcome(tuple(metrics), tuple(written), [stacked, *written.values()])

    def _require_averaged(self, parameters: Sequence[Tensor]) -> None:
        known = self._has_gradient
        if known and self._ranks.size > 1 and parameters and not any(known.values()):
            raise RuntimeError(
                "With several ranks, the step must call update.backward(loss), not loss.backward()."
            )

    def _take_watched(self, keys: tuple[Any, ...], dimensions: int, columns: Sequence[Tensor]) -> Outcome:
        """A step, after which the parameters that are not being trained may be named."""
        known = self._has_gradient
        if known is None:
            return self._paths(keys, dimensions, columns)
        closure = Closure(self._step) if self._steps_to_wait is None else None
        hooks = [
            parameter.register_post_accumulate_grad_hook(lambda own: known.update({own: True}))
            for parameter in self._optimizers.parameters()
            if parameter.requires_grad and self._ranks.size == 1  # alone, `loss.backward()` will do
        ]
        try:
            outcome = self._paths(keys, dimensions, columns)
        finally:
            for hook in hooks:
                hook.remove()
        if closure is not None:
            self._names = closure.names | self._names
            self._steps_to_wait = (
                1 if all(x.fills_a_gap for x in closure.changes()) else _STEPS_TO_GET_A_GRADIENT
            )
        self._steps_to_wait = (self._steps_to_wait or 0) - 1
        idle = [self._names.get(id(p), f"a tensor {list(p.shape)}") for p, has in known.items() if not has]
        if not (idle and self._steps_to_wait):
            self._has_gradient = None
            if idle and self._ranks.rank == 0:
                more = f" and {len(idle) - 8} more" if len(idle) > 8 else ""
                notice(f"warning: these get no gradient, so they do not train: {', '.join(idle[:8])}{more}.")
        return outcome

    def _metrics(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        rows: dict[tuple[str, ...], list[Tensor]] = {}  # an eager step may not return the same each time
        for outcome in outcomes:
            rows.setdefault(outcome.names, []).append(outcome.tensors[0])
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
    keys, columns = tuple(entries), [column.contiguous() for column in entries.values()]
    if not minibatch or minibatch >= shape.numel():
        return [(keys, len(shape), columns)]
    size = max(1, minibatch * shape[0] // shape.numel())
    return [(keys, len(shape), piece) for piece in zip(*(c.split(size) for c in columns), strict=True)]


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
