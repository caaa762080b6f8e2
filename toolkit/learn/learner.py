"""An `Update` that minimises a TorchRL loss with the optimiser that the flags name."""

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import A2CLoss, KLPENPPOLoss, PPOLoss

from toolkit.config import OptimizerSettings, RunConfig
from toolkit.config.base import BaseConfig
from toolkit.learn.advantages import explained_share
from toolkit.learn.idle import IdleWeights
from toolkit.learn.objective import LossState, Objective
from toolkit.learn.optimizer import FlatOptimizer
from toolkit.learn.precision import runs_in_bfloat16
from toolkit.learn.step_runner import Minibatch, StepRunner, compile_mode, split
from toolkit.learn.update import Update
from toolkit.models import ActorCritic, Agent
from toolkit.models.networks.cores import unrolling
from toolkit.parallel import Ranks

_MASK = ("collector", "mask")
_LOSS_KEYS = ("action", "action_log_prob", "advantage", "value_target", _MASK)
_MOST_WEIGHTS_TO_PREPARE_INSIDE = 100_000  # in a graph, `add_values` runs the network on twice the rows


class Learner(Update):
    """Trains `model`, and any parameters of `loss`, with the optimiser, clipping and schedule in `config`.

    `updates` is about how many steps the run will take, for `compile="auto"`. With `ranks`, every step
    follows the mean of their gradients. A PPO or A2C loss on an `ActorCritic` gets only the batch entries
    that it needs; name any others that a subclass reads in `extra_keys`.

    With `prepare`, `step` takes a batch as it was collected, and trains on `prepare(batch)`, which adds its
    values and advantages. For a small network that is compiled along with the update.
    """

    def __init__(
        self,
        model: Agent,
        loss: Any,
        config: RunConfig,
        *,
        updates: int = 0,
        ranks: Ranks | None = None,
        extra_keys: Sequence[str] = (),
        prepare: Callable[[TensorDict], TensorDict] | None = None,
    ) -> None:
        if not isinstance(config, OptimizerSettings):
            raise TypeError(
                "A Learner needs the optimiser's flags. Add OptimizerSettings to the Config's bases."
            )
        self._is_recurrent = model.state_size > 0
        self._objective = Objective(model, loss, runs_in_bfloat16(config.precision, model))
        self._loss_state = LossState(loss, model)
        trained = [p for p in [*model.parameters(), *self._loss_state.parameters()] if p.requires_grad]
        critic = (
            model.critic_parameters() if isinstance(model, ActorCritic) else self._loss_state.parameters()
        )
        self._keys = _keys_read(model, loss, extra_keys)
        self.optimizer = FlatOptimizer(trained, critic, config)
        self.optimizer.join_weights()
        self.stepped = dict(self.optimizer.tensors)
        """What `apply` steps. In an A3C worker, these are replaced by shared tensors."""
        self.is_compiled_elsewhere = False
        self._gradient = torch.zeros_like(self.stepped["weights"])
        is_small = len(self._gradient) <= _MOST_WEIGHTS_TO_PREPARE_INSIDE
        self._inside = prepare if is_small else None
        self._outside = None if is_small else prepare
        self._require_ranks: Callable[[], None] = lambda: None
        super().__init__(self._follow_gradient, config, optimizers=(), updates=updates, ranks=ranks)
        self._measuring = self._make_runner(self._keep_gradient, config, updates, Ranks(), ())
        self._applying = StepRunner(self._apply_gradient, compile_mode(config, updates), Ranks())

    @property
    def compiled(self) -> bool:
        """Whether updates are running as a compiled graph."""
        return super().compiled or self._measuring.graph.is_compiled or self.is_compiled_elsewhere

    @property
    def has_stepped(self) -> bool:
        return super().has_stepped or self._measuring.has_stepped

    def schedule(self, progress: float, *, critic_only: bool = False) -> float:
        """Set and return the learning rate for a run that is `progress` (0 to 1) of the way through."""
        lr = self.optimizer.schedule(progress)
        self.stepped["lr"].fill_(lr)  # an A3C worker has another
        self.stepped["active"][0] = not critic_only
        return lr

    def samples(self, batch: TensorDict, sequence: int) -> TensorDict:
        """The entries that the update reads, in pieces that may be shuffled.

        A piece is one step, or for a recurrent model `sequence` consecutive steps.
        """
        needed = self._needed(batch)
        return needed.reshape(-1, sequence) if self._is_recurrent else needed.flatten()

    def step(
        self,
        batch: TensorDict | Iterable[TensorDict],
        minibatch: int | None = None,
        *,
        target_kl: float | None = None,
    ) -> dict[str, float]:
        """Update once on `batch`, or once on each `minibatch` frames of it in turn. Returns mean metrics.

        Several batches, such as `passes` gives, go faster in one call than in one each. None follows a batch
        whose `kl` passes `target_kl`.
        """
        batches = [batch] if isinstance(batch, TensorDictBase) else batch
        self._require_ranks()
        if target_kl is None:
            return self._runner(self._minibatches(batches, minibatch))
        found = []
        for own in batches:
            found.append(self._runner(self._minibatches([own], minibatch)))
            if found[-1]["kl"] > target_kl:
                break
        return {name: statistics.fmean(own[name] for own in found) for name in found[0]}

    def __call__(self, batch: TensorDict, minibatch: int | None = None) -> dict[str, float]:
        return self.step(batch, minibatch)

    def gradient(self, batch: TensorDict) -> tuple[Tensor, dict[str, float]]:
        """This process's gradient as one flat tensor, and the loss's metrics. Nothing is changed."""
        metrics = self._measuring(self._minibatches([batch], None))
        return self._gradient.clone(), metrics

    def apply(self, gradient: Tensor) -> dict[str, float]:
        """Clip a flat gradient and take one optimiser step along it."""
        # They go in as the step's batch. A check works on copies of that, and so leaves other workers alone.
        entries = self.stepped | {"gradient": gradient.to(self.stepped["weights"].device)}
        return self._applying(split(entries, torch.Size(), None))

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def trained_parameters(self) -> list[Tensor]:
        return self.optimizer.parameters

    def saved_beside(self) -> dict[str, Any]:
        return {"loss": self._loss_state} | super().saved_beside()

    def require_ranks(self, count: int, name: str) -> None:
        """Only `step` needs them. A recipe that calls `gradient` averages that itself."""
        self._require_ranks = functools.partial(super().require_ranks, count, name)

    def _needed(self, batch: TensorDict) -> TensorDict:
        return batch if self._keys is None else batch.select(*self._keys, strict=False)

    def _minibatches(self, batches: Iterable[TensorDict], minibatch: int | None) -> Iterator[Minibatch]:
        last = None
        for batch in batches:
            if batch is not last:
                ready = self._outside(batch) if self._outside else batch
                if self._keys is None or self._inside or self._outside:
                    entries = dict(ready.items(True, True))
                else:
                    entries = {
                        key: value for key in self._keys if (value := ready.get(key, None)) is not None
                    }
                last, pieces = batch, split(entries, batch.shape, minibatch)
            yield from pieces

    def _make_runner(
        self, step: Any, config: BaseConfig, updates: int, ranks: Ranks, optimizers: Any
    ) -> StepRunner:
        runner = StepRunner(step, compile_mode(config, updates), ranks)
        named = [
            *self._objective.loss.named_parameters("loss"),
            *self._objective.model.named_parameters("model"),
        ]
        runner.idle = IdleWeights(ranks, 1, lambda: {id(own): name for name, own in named})
        return runner

    def _follow_gradient(self, batch: TensorDict) -> dict[str, Tensor]:
        gradient, metrics, played = self._measure(batch, self._runner)
        # A rank counts for as many steps as it played.
        gradient = self._runner.across_ranks(gradient, None if played is None else played.sum().float())
        return metrics | {"grad_norm": self.optimizer.apply(self.optimizer.tensors, gradient)}

    def _keep_gradient(self, batch: TensorDict) -> dict[str, Tensor]:
        gradient, metrics, _ = self._measure(batch, self._measuring)
        self._gradient.copy_(gradient)
        return metrics

    def _apply_gradient(self, batch: TensorDict) -> dict[str, Tensor]:
        return {"grad_norm": self.optimizer.apply(dict(batch.items()), batch["gradient"])}

    def _measure(
        self, batch: TensorDict, runner: StepRunner
    ) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
        """The flat gradient, the metrics, and which steps were played."""
        if self._inside:
            with unrolling(self._objective.model, torch.compiler.is_compiling()):
                batch = self._inside(batch)
        total, metrics = self._objective(batch)
        if self._inside or self._outside:
            metrics["explained_variance"] = explained_share(batch)
        gradient = self.optimizer.flat_gradient(runner.gradients(total, self.optimizer.parameters))
        return gradient, metrics, batch.get(_MASK, None)


def _keys_read(model: Agent, loss: Any, extra_keys: Sequence[str]) -> list[Any] | None:
    """The entries of a batch that the loss needs, or None if they are not known."""
    if not (isinstance(model, ActorCritic) and isinstance(loss, PPOLoss | A2CLoss)):
        return None
    keys = [*model.input_keys, *_LOSS_KEYS, *extra_keys]
    if isinstance(loss, KLPENPPOLoss):
        keys.append("current_distribution")
    return keys
