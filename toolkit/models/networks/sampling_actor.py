"""The actor of the soft actor-critics."""

from collections.abc import Sequence
from typing import Any

from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor
from torch.distributions import Categorical
from torch.nn import Hardtanh
from torchrl.modules import ProbabilisticActor, TanhNormal

from toolkit.models.networks.perceptron import perceptron
from toolkit.spaces import Spaces


def sampling_actor(
    spaces: Spaces, hidden: Sequence[int], mean_clip: float | None = None, **layers: Any
) -> ProbabilisticActor:
    """A `perceptron` that draws a legal discrete action, or a Gaussian one through tanh to its bounds.

    `mean_clip` limits the Gaussian's mean, and `layers` go to `perceptron`.
    """
    if spaces.choices:
        body = perceptron(spaces, hidden, spaces.options, ["logits"], **layers)
        masking = [TensorDictModule(_masked, ["logits", "action_mask"], ["logits"])] if spaces.masked else []
        return ProbabilisticActor(
            TensorDictSequential(body, *masking), ["logits"], distribution_class=Categorical
        )
    bounds, keys = spaces.bounds, ["loc", "scale"]
    body = perceptron(spaces, hidden, 2 * spaces.continuous, keys, NormalParamExtractor("exp"), **layers)
    if mean_clip:
        body = TensorDictSequential(body, TensorDictModule(Hardtanh(-mean_clip, mean_clip), ["loc"], ["loc"]))
    return ProbabilisticActor(body, keys, distribution_class=TanhNormal, distribution_kwargs=bounds)


def _masked(logits: Tensor, mask: Tensor) -> Tensor:
    return logits.masked_fill(~mask, -1e8)  # with -inf, the entropy would be NaN
