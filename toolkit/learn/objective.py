"""A model and a TorchRL loss as one function of a batch."""

import types
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss, PPOLoss

from toolkit.graphs import unchecked_entropy
from toolkit.learn.precision import autocast
from toolkit.models import ActorCritic, Agent
from toolkit.models.networks.cores import unrolling

_RENAMED = {"loss_objective": "loss_policy", "loss_critic": "loss_value"}
_NOT_LOGGED = ("ESS", "kl_approx", "mean_ratio", "max_ratio", "explained_variance")  # `kl` says as much


class Objective:
    """Sums a loss's outputs that are named `loss` or `loss_*`, and logs every output."""

    def __init__(self, model: Agent, loss: Any, bf16: bool) -> None:
        self.model, self.loss, self._bf16 = model, loss.to(model.device), bf16
        self._actor: Any = model.actor if isinstance(model, ActorCritic) else None
        if self._actor is not None and hasattr(loss, "entropy_bonus"):
            loss.entropy_bonus = True  # A2CLoss would not report the entropy when its weight is zero
        if isinstance(loss, PPOLoss) and type(loss)._get_entropy is PPOLoss._get_entropy:
            loss._get_entropy = types.MethodType(unchecked_entropy, loss)  # a GPU would be waited for

    def __call__(self, batch: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        model = self.model
        with unrolling(model, torch.compiler.is_compiling()):
            if isinstance(model, ActorCritic):
                terms = self._built_in(model.with_outputs(batch, self._bf16))
            else:
                with autocast(model.device, self._bf16):
                    terms = self.loss(batch.copy())
        summed = [term for key, term in terms.items() if key == "loss" or key.startswith("loss_")]
        if not summed:
            raise ValueError(
                f"The loss returns no `loss` or `loss_*` to minimise, only {list(terms.keys())}."
            )
        total = torch.stack(summed).sum()
        hidden = _NOT_LOGGED if isinstance(self.loss, PPOLoss) else ()
        metrics = {_RENAMED.get(key, key): term for key, term in terms.items() if key not in hidden}
        if "mean_ratio" in terms and "kl_approx" in terms:
            # mean(ratio - 1 - log ratio): unlike the loss's own estimate, it is never negative.
            metrics["kl"] = terms["mean_ratio"] - 1 + terms["kl_approx"]
        return total, metrics | {"loss": total}

    def _built_in(self, batch: TensorDict) -> Any:
        terms = self.loss(batch)
        played = batch.get(("collector", "mask"), None)
        if played is None or "entropy" not in terms:
            return terms
        # The loss's own figures count padding and absent agents too.
        distribution = self._actor.get_dist(batch)
        figures = {"entropy": distribution.entropy()}
        if isinstance(self.loss, ClipPPOLoss):
            moved = distribution.log_prob(batch["action"]) - batch["action_log_prob"]
            is_clipped = (moved.exp() - 1).abs() > self.loss.clip_epsilon
            figures |= {"kl_approx": -moved, "mean_ratio": moved.exp(), "clip_fraction": is_clipped.float()}
        for name, values in figures.items():
            neutral = float(name == "mean_ratio")  # for a minibatch with nothing played
            terms[name] = neutral + (values - neutral).where(played, 0).sum() / played.sum().clamp_min(1)
        return terms


class LossState:
    """What a loss holds besides the model: its own networks, and the buffers that have changed.

    A buffer that still has its first value is a setting, which may differ on resume.
    """

    def __init__(self, loss: nn.Module, model: nn.Module) -> None:
        self._loss, self._model = loss, model
        self._first = {name: own.clone() for name, own in self._tensors().items() if own.ndim == 0}

    def parameters(self) -> list[nn.Parameter]:
        return [own for own in self._tensors().values() if isinstance(own, nn.Parameter)]

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: own.detach()
            for name, own in self._tensors().items()
            if isinstance(own, nn.Parameter) or name not in self._first or own != self._first[name]
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, own in self._tensors().items():
            own.detach().copy_(state.get(name, own).detach())

    def _tensors(self) -> dict[str, Tensor]:
        models = {id(tensor) for tensor in [*self._model.parameters(), *self._model.buffers()]}
        found = [*self._loss.named_parameters(), *self._loss.named_buffers()]
        return {name: tensor for name, tensor in found if id(tensor) not in models and not tensor.is_meta}
