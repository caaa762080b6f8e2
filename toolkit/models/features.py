"""The built-in encoder, for a TorchRL network of your own."""

import torch
from torch import Tensor, nn

from toolkit.models.encoders import Encoder
from toolkit.spaces import Spaces


class Features(nn.Module):
    """Any observation as `width` numbers. Call it with the entries under `spaces.keys`, in that order.

    Vectors are flattened, discrete values are one-hot, and images go through convolutions. `with_action` is
    for a Q-function: a continuous action comes last, and is scaled from its bounds to [-1, 1].
    """

    middle: Tensor
    reach: Tensor

    def __init__(self, spaces: Spaces, with_action: bool = False) -> None:
        super().__init__()
        self.encoder = Encoder(spaces.leaves, normalize=False)
        self.width = self.encoder.width + spaces.continuous * with_action
        self._keys, self._with_action = [leaf.key for leaf in spaces.leaves], with_action
        if with_action:
            low, high = spaces.bounds.values()
            self.register_buffer("middle", (high + low) / 2)
            self.register_buffer("reach", (high - low) / 2)

    def forward(self, *entries: Tensor) -> Tensor:
        features = self.encoder(dict(zip(self._keys, entries, strict=not self._with_action)))
        if not self._with_action:
            return features
        return torch.cat([features, (entries[-1] - self.middle) / self.reach], -1)
