"""TorchRL replay buffers, set up for the recipes."""

import logging

import torch
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

# TorchRL announces each new storage on standard output, which is for results.
logging.getLogger("torchrl").addFilter(lambda record: "Initialized Lazy" not in record.getMessage())


def batch_buffer(size: int, device: torch.device) -> TensorDictReplayBuffer:
    """Holds one batch. Each `sample()` is all of it, newly shuffled.

    Sampling costs as much as a small compiled update, so it is done once an epoch, not once a minibatch.
    """
    storage = LazyTensorStorage(size, device=device)
    return TensorDictReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(), batch_size=size)
