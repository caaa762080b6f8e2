"""TorchRL replay buffers, set up for the recipes."""

import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from toolkit.errors import InputError
from toolkit.models import ActorCritic

# TorchRL announces each new storage on standard output, which is for results.
logging.getLogger("torchrl").addFilter(lambda record: "Initialized Lazy" not in record.getMessage())


def batch_buffer(size: int, device: torch.device) -> TensorDictReplayBuffer:
    """Holds one batch. Each `sample()` is all of it, newly shuffled.

    Sampling costs as much as a small compiled update, so it is done once an epoch, not once a minibatch.
    """
    storage = LazyTensorStorage(size, device=device)
    return TensorDictReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(), batch_size=size)


def passes(buffer: TensorDictReplayBuffer, epochs: int, minibatch: int) -> Iterator[TensorDict]:
    """A `batch_buffer`'s batch, shuffled anew for each epoch unless one minibatch holds all of it."""
    shuffled = None
    for _ in range(epochs):
        if shuffled is None or minibatch < shuffled.numel():
            shuffled = buffer.sample()
        yield shuffled


class ReplayMemory:
    """The last `frames` frames, as rows of `steps` steps, for one thread to fill as another samples.

    It stays on the CPU, in the dtypes that it was given.
    """

    bulky = True  # a run saves it in its checkpoints, but does not copy it between them

    def __init__(self, model: ActorCritic, frames: int, steps: int) -> None:
        # Saving makes a second copy.
        needed = 2 * frames * (model.spaces.frame_bytes + 8 * model.network.state_size)
        if needed > (total := psutil.virtual_memory().total):
            raise InputError(
                f"A replay memory of {frames:,} frames needs about {needed / 2**30:,.1f} GiB, and this "
                f"machine has {total / 2**30:,.1f} GiB. Lower --replay-size."
            )
        self._steps, self._capacity, self._written = steps, max(1, frames // steps), 0
        self._buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(self._capacity))
        self._lock = threading.Lock()

    @property
    def frames(self) -> int:
        return min(self._written, self._capacity) * self._steps

    def extend(self, batch: TensorDict) -> None:
        rows = batch[-self._capacity :].copy()
        with self._lock:
            self._buffer.extend(rows)
            self._written += len(rows)

    def sample(self, rows: int) -> TensorDict:
        with self._lock:
            return self._buffer.sample(rows)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            rows = (
                self._buffer[torch.arange(len(self._buffer))].exclude("index").to_dict()
                if self._written
                else {}
            )
            return {"rows": rows, "written": self._written}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Each row goes back to its place, so the same random draws pick the same rows."""
        if state["written"]:
            rows = TensorDict(state["rows"], state["rows"]["env"].shape)
            self.extend(rows)
            if cursor := state["written"] % self._capacity * (state["written"] > self._capacity):
                self.extend(rows[:cursor])  # moves the writer on to the oldest row
            self._written = state["written"]
