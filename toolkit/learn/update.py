"""A recipe's own update step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.config.base import BaseConfig
from toolkit.config.bases import OffPolicyConfig
from toolkit.errors import InputError
from toolkit.learn.precision import for_own_step
from toolkit.learn.step_runner import StepRunner, compile_mode, split
from toolkit.parallel import Ranks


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
        ranks = ranks or Ranks()
        optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        if not updates and isinstance(config, OffPolicyConfig):
            updates = int(config.frames * config.replay_ratio / config.minibatch / ranks.size)
        self._runner = self._make_runner(step, config, updates, ranks, optimizers)

    @property
    def compiled(self) -> bool:
        """Whether steps are running as a compiled graph."""
        return self._runner.graph.is_compiled

    @property
    def has_stepped(self) -> bool:
        return self._runner.has_stepped

    def __call__(self, batch: TensorDict, minibatch: int | None = None) -> dict[str, float]:
        """Step once on `batch`, or once on each `minibatch` frames of it in turn. Returns mean metrics.

        Entries that the step sets in its batch, such as `td_error`, are set in `batch`.
        """
        outcomes = self._runner.take_all(split(dict(batch.items(True, True)), batch.shape, minibatch))
        written = {labels.written for labels, _ in outcomes}
        if len(written) == 1:
            for index, key in enumerate(written.pop(), 1):
                parts = [tensors[index] for _, tensors in outcomes]
                batch.set(key, parts[0] if len(parts) == 1 else torch.cat(parts))
        return self._runner.metrics(outcomes)

    def backward(self, loss: Tensor, *, sparing: nn.Module | None = None) -> None:
        """In place of `loss.backward()`: add its gradient, averaged over ranks, to what is optimised.

        It may be called several times in a step. The parameters of `sparing` get none of this loss's.
        """
        if not (optimized := self._runner.optimizers.parameters()):
            raise ValueError("update.backward needs weights to train. Give their optimiser in optimizers=.")
        spared = set() if sparing is None else set(sparing.parameters())
        parameters = [own for own in optimized if own.requires_grad and own not in spared]
        found = zip(parameters, self._runner.gradients(loss, parameters), strict=True)
        gradients = {parameter: gradient for parameter, gradient in found if gradient is not None}
        if self._runner.ranks.size > 1 and gradients:
            flat = self._runner.across_ranks(torch.cat([own.flatten() for own in gradients.values()]))
            pieces = zip(gradients, flat.split([parameter.numel() for parameter in gradients]), strict=True)
            gradients = {
                parameter: piece.view(parameter.shape).to(parameter.dtype) for parameter, piece in pieces
            }
        for parameter, gradient in gradients.items():
            if parameter.grad is None:
                # A copy, as in `Tensor.backward`: two parameters may be given one tensor, or an expanded one.
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            else:
                parameter.grad = parameter.grad + gradient

    def state_dict(self) -> dict[str, Any]:
        """The optimisers' state, in the layout of one `torch.optim` optimiser with all their groups."""
        return self._runner.optimizers.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._runner.optimizers.load_state_dict(state)
        self._runner.graph.forget()

    def trained_parameters(self) -> list[Tensor]:
        return self._runner.optimizers.parameters()

    def saved_beside(self) -> dict[str, Any]:
        """What a run must save with it, by name."""
        return {"compiling": self._runner.graph.history}

    def require_ranks(self, count: int, name: str) -> None:
        if self._runner.ranks.size != count:
            raise InputError(f"{name} does not average over the ranks. Give it ranks=run.ranks.")

    def _make_runner(
        self, step: Any, config: BaseConfig, updates: int, ranks: Ranks, optimizers: Sequence[Optimizer]
    ) -> StepRunner:
        step, mode = for_own_step(step, config, compile_mode(config, updates))
        return StepRunner(step, mode, ranks, optimizers)
