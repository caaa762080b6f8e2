"""TorchRL replay buffers, set up for the recipes."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from toolkit.memory_limit import require_memory
from toolkit.models import Agent

# TorchRL announces each new storage on standard output, which is for results.
logging.getLogger("torchrl").addFilter(lambda record: "Initialized Lazy" not in record.getMessage())
_MOST_KEPT = 32 << 20  # bytes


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

    It stays on the CPU, in the dtypes that it was given. `Replay` is the memory for single steps.
    """

    bulky = True  # a run saves it in its checkpoints, but does not copy it between them

    def __init__(self, model: Agent, frames: int, steps: int) -> None:
        # Saving makes a second copy.
        needed = 2 * frames * (model.spaces.frame_bytes + 8 * model.state_size)
        require_memory(needed, f"A replay memory of {frames:,} frames", "Lower --replay-size")
        self._steps, self._capacity, self._written = steps, max(1, frames // steps), 0
        self._buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(self._capacity))
        self._row_bytes = steps * model.spaces.frame_bytes
        self._lock = threading.RLock()
        self._overwritten: list[tuple[Tensor, TensorDict]] | None = None  # since `snapshot`

    @property
    def frames(self) -> int:
        return min(self._written, self._capacity) * self._steps

    def extend(self, batch: TensorDict) -> None:
        rows = batch[-self._capacity :].copy().cpu()
        with self._lock:
            self._keep_overwritten(len(rows))
            self._buffer.extend(rows)
            self._written += len(rows)

    def sample(self, rows: int) -> TensorDict:
        with self._lock:
            return self._buffer.sample(rows)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            if not self._written:
                return {"rows": {}, "written": 0, "shape": []}
            rows = self._buffer[torch.arange(len(self._buffer))].exclude("index")
            return {"rows": rows.to_dict(), "written": self._written, "shape": list(rows.shape[1:])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Each row goes back to its place, so the same random draws pick the same rows."""
        if state["written"]:
            rows = TensorDict(state["rows"], [min(state["written"], self._capacity), *state["shape"]])
            self.extend(rows)
            cursor = state["written"] % self._capacity
            if cursor and state["written"] > self._capacity:
                self.extend(rows[:cursor])  # moves the writer on to the oldest row
            self._written = state["written"]

    def restore(self, state: Mapping[str, Any], fetch: Callable[[str], Any]) -> None:
        self.load_state_dict(state)

    def snapshot(self) -> Callable[[Any], dict[str, Any]]:
        """A function that gives the present `state_dict` later, unless much is overwritten by then."""
        with self._lock:
            written = self._written
            self._overwritten = overwritten = list[tuple[Tensor, TensorDict]]()

        def read(pages: Any) -> dict[str, Any]:
            with self._lock:
                state = self.state_dict()
                if self._overwritten is not overwritten:
                    return state
                rows = TensorDict(state["rows"], [len(self._buffer), *state["shape"]])
                for places, old in reversed(overwritten):
                    rows[places] = old
            return state | {"rows": rows[:written].to_dict(), "written": written}

        return read

    def _keep_overwritten(self, count: int) -> None:
        if self._overwritten is None or self._written + count <= self._capacity:
            return
        places = torch.arange(self._written, self._written + count) % self._capacity
        if (count + sum(len(kept) for kept, _ in self._overwritten)) * self._row_bytes > _MOST_KEPT:
            self._overwritten = None
        elif len(places := places[places < len(self._buffer)]):
            self._overwritten.append((places, self._buffer[places].exclude("index")))
