"""A model and a TorchRL loss as one function of a batch."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from toolkit.models import ActorCritic

_METRICS = {
    "loss_objective": "loss_policy",
    "loss_critic": "loss_value",
    "entropy": "entropy",
    "clip_fraction": "clip_fraction",
}


class Objective(nn.Module):
    """Sums a loss's `loss_*` outputs, and picks out the ones to log."""

    def __init__(self, model: ActorCritic, loss: Any, bf16: bool) -> None:
        super().__init__()
        self._bf16 = bf16
        if getattr(loss, "functional", False):
            raise ValueError(
                "Build the loss with functional=False, so that it reads the model's own weights."
            )
        self.model, self.loss = model, loss.to(model.device)
        loss.entropy_bonus = True  # A2CLoss would not report the entropy when its weight is zero
        if hasattr(loss, "_get_entropy"):
            # PPOLoss branches on whether the entropy is finite, which stops tracing. Ours always is.
            loss._get_entropy = lambda distribution, adv_shape: distribution.entropy().unsqueeze(-1)

    def forward(self, batch: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        batch = self.model.with_outputs(batch, self._bf16)
        terms = self.loss(batch)
        if (played := batch.get(("collector", "mask"), None)) is not None:  # the loss reports padding too
            terms["entropy"] = (
                self.model.actor.get_dist(batch).entropy() * played
            ).sum() / played.sum().clamp_min(1)
        total = torch.stack([term for key, term in terms.items() if key.startswith("loss_")]).sum()
        metrics = {"loss": total} | {name: terms[key] for key, name in _METRICS.items() if key in terms}
        if "mean_ratio" in terms:
            # mean(ratio - 1 - log ratio): unlike the loss's own estimate, it is never negative.
            metrics["kl"] = terms["mean_ratio"] - 1 + terms["kl_approx"]
        return total, {name: value.detach() for name, value in metrics.items()}

    def with_stand_ins(
        self,
        parameters: Sequence[Tensor],
        stand_ins: Sequence[Tensor],
        buffers: dict[str, Tensor],
        batch: TensorDict,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`forward`, reading other tensors in place of `parameters` and the buffers, as tracing needs."""
        names = {id(parameter): name for name, parameter in self.named_parameters()}
        weights = {names[id(own)]: other for own, other in zip(parameters, stand_ins, strict=True)}
        # The loss holds the model again, and tying would leave the stand-ins in it afterwards.
        return torch.func.functional_call(self, weights | buffers, (batch,), tie_weights=False)
