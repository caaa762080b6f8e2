"""The one optimiser: Adam, RMSprop, Adagrad or SGD, with the clipping and the schedule that the flags name.

It works on one flat tensor, which is what ranks average and A3C's workers share, and which steps faster than
many small ones. It gives the same weights as `torch.optim`, and saves its state in that layout.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit.config.base import BaseConfig
from toolkit.config.learning_groups import OptimizerSettings

_WHOLE = slice(None)
_BETA1, _BETA2 = 0.9, 0.999
_MOST_AT_ONCE, _PIECE, _MOST_PIECES = 2**19, 2**16, 64
_AVERAGES = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "rmsprop": ("square_avg",),
    "rmsprop-tf": ("square_avg",),
    "adagrad": ("sum",),
    "sgd": (),
}
_Piece = tuple[slice, Tensor, list[Tensor]]  # a place, its gradient, and `active` then Adam's scale and eps


def make_optimizer(parameters: Iterable[Tensor], config: BaseConfig) -> "FlatOptimizer":
    """A `torch.optim.Optimizer` as the `OptimizerSettings` in `config` describe it. Its `step` also clips.

    Call `optimizer.schedule(run.progress)` before each batch's updates. That sets and returns the rate.
    """
    return FlatOptimizer(list(parameters), (), config)


class _Rule:
    """How one step moves the weights. The `sizes` are those of the two groups of weights."""

    def __init__(self, config: OptimizerSettings, sizes: tuple[int, int]) -> None:
        self._config, self._sizes = config, sizes

    def directions(
        self, tensors: Mapping[str, Tensor], gradient: Tensor
    ) -> tuple[Tensor, Iterator[tuple[slice, Tensor]]]:
        """The gradient's norm, and each piece of the way down. Taking the pieces moves the averages."""
        config, active = self._config, tensors["active"]
        steps = tensors["steps"].add_(active).clamp_min(1)
        factors = [active]
        if config.optimizer == "adam":
            # Both corrections for bias go into these two, which saves each weight two divisions.
            correction = (1 - _BETA2**steps).sqrt()
            scale = active * correction / (1 - _BETA1**steps)
            factors += [scale.float(), (config.optimizer_eps * correction).float()]
        pieces: Iterable[_Piece]
        if gradient.is_cpu:
            parts = zip(gradient.split(self._sizes), active, strict=True)
            norms = [torch.linalg.vector_norm(part) * counts for part, counts in parts if len(part)]
            norm, pieces = torch.linalg.vector_norm(torch.stack(norms)), self._pieces(gradient, factors)
        else:
            factors = [self._spread(per_group) for per_group in factors]
            gradient = gradient * factors[0]
            norm, pieces = torch.linalg.vector_norm(gradient), [(_WHOLE, gradient, factors)]
        clip = (config.max_grad_norm / (norm + 1e-6)).clamp(max=1) if config.max_grad_norm else None

        def each() -> Iterator[tuple[slice, Tensor]]:
            for place, part, its_factors in pieces:
                averages = {name: _part(tensors[name], place) for name in _AVERAGES[config.optimizer]}
                yield place, self._direction(averages, part if clip is None else part * clip, *its_factors)

        return norm, each()

    def _direction(
        self, averages: Mapping[str, Tensor], gradient: Tensor, active: Tensor, *corrections: Tensor
    ) -> Tensor:
        config, eps = self._config, self._config.optimizer_eps
        if config.optimizer == "adam":
            mean = averages["exp_avg"].lerp_(gradient, active * (1 - _BETA1))
            square = averages["exp_avg_sq"].lerp_(gradient.square(), active * (1 - _BETA2))
            scale, corrected_eps = corrections
            return scale * mean / (square.sqrt() + corrected_eps)
        if config.optimizer.startswith("rmsprop"):
            square = averages["square_avg"].lerp_(gradient.square(), active * (1 - config.rmsprop_alpha))
            if config.optimizer == "rmsprop-tf":
                return gradient / (square + eps).sqrt()
            return gradient / (square.sqrt() + eps)
        if config.optimizer == "adagrad":
            return gradient / (averages["sum"].add_(gradient.square()).sqrt() + eps)
        return gradient

    def _pieces(self, gradient: Tensor, factors: list[Tensor]) -> Iterator[_Piece]:
        """Parts of each group, so small that the results on the way stay in the processor's cache."""
        length = max(_PIECE, len(gradient) // _MOST_PIECES)
        if len(gradient) <= _MOST_AT_ONCE or torch.compiler.is_compiling():  # the kernels make their own
            length = len(gradient)
        for group, (first, end) in enumerate([(0, self._sizes[0]), (self._sizes[0], len(gradient))]):
            own = [factor[group] for factor in factors]
            for start in range(first, end, length):
                place = slice(start, min(start + length, end))
                yield place, gradient[place] * own[0], own

    def _spread(self, per_group: Tensor) -> Tensor:
        if not self._sizes[1]:
            return per_group[0]
        pairs = zip(per_group, self._sizes, strict=True)
        return torch.cat([value.expand(size) for value, size in pairs])


def _part(whole: Tensor, place: slice) -> Tensor:
    return whole if place is _WHOLE else whole[place]


class FlatOptimizer(Optimizer):
    """`step` follows each parameter's `.grad`. After `join_weights`, `apply` follows one flat gradient.

    The `critic`'s own parameters come last and count their own steps, so that the rest can sit out a burn-in
    and then start as a fresh optimiser would.
    """

    def __init__(self, parameters: Sequence[Tensor], critic: Sequence[Tensor], config: Any) -> None:
        if not isinstance(config, OptimizerSettings):
            raise TypeError("This needs the optimiser's flags. Add OptimizerSettings to the Config's bases.")
        super().__init__(parameters, {"lr": cast(Any, config).lr})
        self._config = cast(Any, config)
        critic_ids = {id(parameter) for parameter in critic}
        self.parameters = sorted(parameters, key=lambda parameter: id(parameter) in critic_ids)
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self._groups = [int(id(parameter) in critic_ids) for parameter in self.parameters]
        boundary = sum(self._sizes[: self._groups.count(0)])
        self._rule = _Rule(config, (boundary, sum(self._sizes) - boundary))
        weights = self._flat_weights()
        first = 1.0 if config.optimizer == "rmsprop-tf" else 0.0
        self.tensors = {name: torch.full_like(weights, first) for name in _AVERAGES[config.optimizer]} | {
            "lr": weights.new_full((), self._config.lr),
            "steps": weights.new_zeros(2, dtype=torch.float64),
            "active": weights.new_ones(2),
        }
        self.param_groups[0]["lr"] = self.tensors["lr"]  # a tensor, so that a graph follows it

    def schedule(self, progress: float) -> float:
        """Set and return the learning rate for a run that is `progress` (0 to 1) of the way through."""
        config: Any = self._config
        lr = config.lr
        if config.lr_end is not None:
            lr += (config.lr_end - config.lr) * progress
        elif config.lr_schedule == "linear":
            lr *= 1 - progress
        self._set_rate(lr)
        return lr

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if all(parameter.grad is None for parameter in self.parameters):
            return
        gradient = self.flat_gradient([parameter.grad for parameter in self.parameters])
        _, pieces = self._rule.directions(self.tensors, gradient)
        changes = [self.param_groups[0]["lr"] * direction for _, direction in pieces]
        change = changes[0] if len(changes) == 1 else torch.cat(changes)
        for parameter, own in zip(self.parameters, self.views(change), strict=True):
            parameter.sub_(own)

    def join_weights(self) -> None:
        """Make the parameters views of one tensor, `tensors["weights"]`."""
        self.tensors["weights"] = self._flat_weights()
        for parameter, view in zip(self.parameters, self.views(self.tensors["weights"]), strict=True):
            parameter.data = view

    def apply(self, tensors: Mapping[str, Tensor], gradient: Tensor) -> Tensor:
        """Step `tensors`, which are these or shared ones, in place. Returns the norm before clipping."""
        norm, pieces = self._rule.directions(tensors, gradient)
        for place, direction in pieces:
            _part(tensors["weights"], place).sub_(tensors["lr"] * direction)
        return norm

    def flat_gradient(self, gradients: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(gradients, self.parameters, strict=True)
        return torch.cat(
            [(torch.zeros_like(weight) if own is None else own).flatten() for own, weight in pairs]
        )

    def views(self, flat: Tensor) -> list[Tensor]:
        pieces = zip(flat.split(self._sizes), self.parameters, strict=True)
        return [piece.view(parameter.shape) for piece, parameter in pieces]

    def state_dict(self) -> dict[str, Any]:
        config = self._config
        options: dict[str, dict[str, Any]] = {
            "adam": {"betas": (_BETA1, _BETA2)},
            "rmsprop": {"alpha": config.rmsprop_alpha},
            "adagrad": {"lr_decay": 0, "initial_accumulator_value": 0},
            "sgd": {"momentum": 0, "dampening": 0},
        }
        group = {"lr": float(self.param_groups[0]["lr"]), "eps": config.optimizer_eps, "weight_decay": 0}
        states = dict(enumerate(state | {"step": state["step"].clone()} for state in self._states()))
        return {
            "state": states,
            "param_groups": [
                group | options[config.optimizer.removesuffix("-tf")] | {"params": list(states)}
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        [group] = state_dict["param_groups"]
        self._set_rate(group.get("lr", self._config.lr))
        for index, state in zip(group["params"], self._states(), strict=False):
            if index in state_dict["state"]:  # as in torch, a parameter that has not been stepped has none
                for name, view in state.items():
                    view.copy_(torch.as_tensor(state_dict["state"][index][name]))

    def _set_rate(self, lr: float) -> None:
        self.param_groups[0]["lr"] = self.tensors["lr"].fill_(lr)

    def _flat_weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def _states(self) -> list[dict[str, Tensor]]:
        """Views of each parameter's state, in the order in which they were given."""
        averages = {name: self.views(self.tensors[name]) for name in _AVERAGES[self._config.optimizer]}
        states = {
            id(parameter): {"step": self.tensors["steps"][group]} | {k: v[i] for k, v in averages.items()}
            for i, (parameter, group) in enumerate(zip(self.parameters, self._groups, strict=True))
        }
        return [states[id(parameter)] for parameter in self.param_groups[0]["params"]]
