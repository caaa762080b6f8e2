"""Adam, RMSprop, Adagrad and SGD on one flat tensor.

One tensor is what ranks average and A3C's workers share, and it steps faster than many small ones. These
rules give the same weights as `torch.optim`, and their state is saved in its layout.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import RunConfig

_BETA1, _BETA2 = 0.9, 0.999
_MOST_AT_ONCE, _PIECE, _MOST_PIECES = 2**19, 2**16, 64
_AVERAGES = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "rmsprop": ("square_avg",),
    "rmsprop-tf": ("square_avg",),
    "adagrad": ("sum",),
    "sgd": (),
}
# Weights and averages, their gradient, and whether they are active followed by Adam's corrections.
_Piece = tuple[Mapping[str, Tensor], Tensor, list[Tensor]]


class Rule:
    """How one step changes the tensors. The `sizes` are those of the two groups of weights."""

    def __init__(self, config: RunConfig, sizes: tuple[int, int]) -> None:
        self._config, self._sizes = config, sizes

    def apply(self, tensors: Mapping[str, Tensor], gradient: Tensor) -> Tensor:
        """Clip `gradient` and step `tensors` in place. Returns the norm before clipping."""
        config, active = self._config, tensors["active"]
        steps = tensors["steps"].add_(active).clamp_min(1)
        factors = [active]
        if config.optimizer == "adam":
            factors += [(1 - _BETA1**steps).float(), (1 - _BETA2**steps).sqrt().float()]
        state = {name: tensors[name] for name in ("weights", *_AVERAGES[config.optimizer])}
        pieces: Iterable[_Piece]
        if gradient.is_cpu and len(gradient) > _MOST_AT_ONCE:
            norms = torch.stack([torch.linalg.vector_norm(part) for part in gradient.split(self._sizes)])
            norm, pieces = torch.linalg.vector_norm(norms * active), self._pieces(state, gradient, factors)
        else:
            factors = [self._spread(per_group) for per_group in factors]
            gradient = gradient * factors[0]
            norm, pieces = torch.linalg.vector_norm(gradient), [(state, gradient, factors)]
        clip = (config.max_grad_norm / (norm + 1e-6)).clamp(max=1) if config.max_grad_norm else None
        for own, part, its_factors in pieces:
            direction = self._direction(own, part if clip is None else part * clip, *its_factors)
            own["weights"].sub_(tensors["lr"] * direction)
        return norm

    def _direction(
        self, averages: Mapping[str, Tensor], gradient: Tensor, active: Tensor, *corrections: Tensor
    ) -> Tensor:
        config, eps = self._config, self._config.optimizer_eps
        if config.optimizer == "adam":
            mean = averages["exp_avg"].lerp_(gradient, active * (1 - _BETA1))
            square = averages["exp_avg_sq"].lerp_(gradient.square(), active * (1 - _BETA2))
            return active * (mean / corrections[0]) / (square.sqrt() / corrections[1] + eps)
        if config.optimizer.startswith("rmsprop"):
            square = averages["square_avg"].lerp_(gradient.square(), active * (1 - config.rmsprop_alpha))
            return gradient / (
                square.sqrt() + eps if config.optimizer == "rmsprop" else (square + eps).sqrt()
            )
        if config.optimizer == "adagrad":
            return gradient / (averages["sum"].add_(gradient.square()).sqrt() + eps)
        return gradient

    def _pieces(
        self, state: Mapping[str, Tensor], gradient: Tensor, factors: list[Tensor]
    ) -> Iterator[_Piece]:
        """Parts of each group, so small that the results on the way stay in the processor's cache."""
        length = max(_PIECE, len(gradient) // _MOST_PIECES)
        for group, (first, end) in enumerate([(0, self._sizes[0]), (self._sizes[0], len(gradient))]):
            own = [factor[group] for factor in factors]
            for start in range(first, end, length):
                place = slice(start, min(start + length, end))
                yield {name: whole[place] for name, whole in state.items()}, gradient[place] * own[0], own

    def _spread(self, per_group: Tensor) -> Tensor:
        pairs = zip(per_group, self._sizes, strict=True)
        return torch.cat([value.expand(size) for value, size in pairs])


class FlatOptimizer:
    """Makes `parameters` views of one tensor, `tensors["weights"]`, and steps that.

    The critic's own parameters come last and count their own steps, so that the rest can sit out a burn-in
    and then start as a fresh optimiser would.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], critic: Sequence[nn.Parameter], config: RunConfig
    ) -> None:
        self._config = config
        self._saved_order = list(parameters)
        critic_ids = {id(parameter) for parameter in critic}
        self.parameters = sorted(parameters, key=lambda parameter: id(parameter) in critic_ids)
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self._groups = [int(id(parameter) in critic_ids) for parameter in self.parameters]
        boundary = sum(self._sizes[: self._groups.count(0)])
        self.rule = Rule(config, (boundary, sum(self._sizes) - boundary))
        weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        for parameter, view in zip(self.parameters, self.views(weights), strict=True):
            parameter.data = view
        first = float(config.optimizer == "rmsprop-tf")
        self.tensors = {name: torch.full_like(weights, first) for name in _AVERAGES[config.optimizer]} | {
            "weights": weights,
            "lr": weights.new_full((), config.lr),
            "steps": weights.new_zeros(2, dtype=torch.float64),
            "active": weights.new_ones(2),
        }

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
        group = {"lr": float(self.tensors["lr"]), "eps": config.optimizer_eps, "weight_decay": 0}
        states = dict(enumerate(state | {"step": state["step"].clone()} for state in self._states()))
        return {
            "state": states,
            "param_groups": [
                group | options[config.optimizer.removesuffix("-tf")] | {"params": list(states)}
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        # A run may have been saved with the model's parameters alone, and not the loss's.
        for index, state in zip(saved["param_groups"][0]["params"], self._states(), strict=False):
            for name, view in state.items():
                view.copy_(torch.as_tensor(saved["state"][index][name]))

    def _states(self) -> list[dict[str, Tensor]]:
        """Views of each parameter's state, in the order of `model.parameters()`."""
        averages = {name: self.views(self.tensors[name]) for name in _AVERAGES[self._config.optimizer]}
        states = {
            id(parameter): {"step": self.tensors["steps"][group]} | {k: v[i] for k, v in averages.items()}
            for i, (parameter, group) in enumerate(zip(self.parameters, self._groups, strict=True))
        }
        return [states[id(parameter)] for parameter in self._saved_order]
