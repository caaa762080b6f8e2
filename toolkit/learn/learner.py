"""An `Update` that minimises a TorchRL loss with the optimiser that the flags name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import A2CLoss, KLPENPPOLoss, PPOLoss

from toolkit.config import OptimizerSettings, RunConfig
from toolkit.learn.advantages import explained_share
from toolkit.learn.flat_optimizer import FlatOptimizer
from toolkit.learn.idle import IdleWeights
from toolkit.learn.objective import LossState, Objective, runs_in_bfloat16
from toolkit.learn.stepper import Stepper
from toolkit.learn.update import Minibatch, Update, split
from toolkit.models import ActorCritic, Agent
from toolkit.models.cores import unrolling
from toolkit.parallel import Ranks

_MASK = ("collector", "mask")
_LOSS_KEYS = ("action", "action_log_prob", "advantage", "value_target", _MASK)
_MOST_WEIGHTS_TO_PREPARE_INSIDE = 100_000  # in a graph, `add_values` runs the network on twice the rows


class Learner:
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
        self._config, self._is_recurrent = config, model.state_size > 0
        objective = Objective(model, loss, runs_in_bfloat16(config.precision, model))
        self._loss_state = LossState(loss, model)
        trained = [p for p in [*model.parameters(), *self._loss_state.parameters()] if p.requires_grad]
        self._keys: list[Any] | None = None
        if isinstance(model, ActorCritic):
            critic = model.critic_parameters()
            if isinstance(loss, PPOLoss | A2CLoss):
                self._keys = [*model.input_keys, *_LOSS_KEYS, *extra_keys]
                self._keys += ["current_distribution"] * isinstance(loss, KLPENPPOLoss)
        else:
            critic = self._loss_state.parameters()
        self._optimizer = FlatOptimizer(trained, critic, config)
        self._gradient = torch.zeros_like(self._optimizer.tensors["weights"])
        is_small = len(self._gradient) <= _MOST_WEIGHTS_TO_PREPARE_INSIDE
        self._inside = prepare if is_small else None
        self._outside = None if is_small else prepare
        self._stepping = self._make_update(objective, None, updates, ranks)
        self._measuring = self._make_update(objective, self._gradient, updates, None)
        self._stepper = Stepper(self._optimizer, config, updates)

    @property
    def compiled(self) -> bool:
        """Whether updates are running as a compiled graph."""
        return self._stepping.compiled or self._measuring.compiled or self._stepper.compiled_elsewhere

    def schedule(self, progress: float, *, critic_only: bool = False) -> float:
        """Set and return the learning rate for a run that is `progress` (0 to 1) of the way through."""
        lr = self._config.lr * (1 - progress if self._config.lr_schedule == "linear" else 1)
        self._stepper.stepped["lr"].fill_(lr)
        self._stepper.stepped["active"][0] = not critic_only
        return lr

    def samples(self, batch: TensorDict, sequence: int) -> TensorDict:
        """The entries that the update reads, in pieces that may be shuffled.

        A piece is one step, or for a recurrent model `sequence` consecutive steps.
        """
        needed = self._needed(batch)
        return needed.reshape(-1, sequence) if self._is_recurrent else needed.flatten()

    def step(
        self, batch: TensorDict | Iterable[TensorDict], minibatch: int | None = None
    ) -> dict[str, float]:
        """Update once on `batch`, or once on each `minibatch` frames of it in turn. Returns mean metrics.

        Several batches, such as `passes` gives, go faster in one call than in one each.
        """
        batches = [batch] if isinstance(batch, TensorDictBase) else batch
        return self._stepping._metrics(self._stepping._take_all(self._minibatches(batches, minibatch)))

    def gradient(self, batch: TensorDict) -> tuple[Tensor, dict[str, float]]:
        """This process's gradient as one flat tensor, and the loss's metrics. Nothing is changed."""
        metrics = self._measuring._metrics(self._measuring._take_all(self._minibatches([batch], None)))
        return self._gradient.clone(), metrics

    def apply(self, gradient: Tensor) -> dict[str, float]:
        """Clip a flat gradient and take one optimiser step along it."""
        return self._stepper.apply(gradient)

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(state)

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

    def _make_update(
        self, objective: Objective, into: Tensor | None, updates: int, ranks: Ranks | None
    ) -> Update:
        """Its step leaves the gradient in `into`, or else follows it."""
        model, loss, optimizer = objective.model, objective.loss, self._optimizer
        inside, is_prepared = self._inside, bool(self._inside or self._outside)

        def step(batch: TensorDict) -> dict[str, Tensor]:
            with unrolling(model, torch.compiler.is_compiling()):
                batch = inside(batch) if inside else batch
            total, metrics = objective(batch)
            if is_prepared:
                metrics["explained_variance"] = explained_share(batch)
            found = zip(update._gradients(total, optimizer.parameters), optimizer.parameters, strict=True)
            gradient = torch.cat([(torch.zeros_like(p) if g is None else g).flatten() for g, p in found])
            if into is not None:
                into.copy_(gradient)
                return metrics
            played = batch.get(_MASK, None)  # a rank counts for as many steps as it played
            gradient = update._across_ranks(gradient, None if played is None else played.sum().float())
            return metrics | {"grad_norm": optimizer.rule.apply(optimizer.tensors, gradient)}

        update = Update(step, self._config, optimizers=(), updates=updates, ranks=ranks)
        named = [*loss.named_parameters("loss"), *model.named_parameters("model")]
        update._idle = IdleWeights(update._ranks, 1, lambda: {id(own): name for name, own in named})
        return update
