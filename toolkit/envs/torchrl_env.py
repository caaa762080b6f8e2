"""A batch of Gymnasium envs as one TorchRL env."""

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase

from toolkit.envs.batch import EnvBatch
from toolkit.envs.source import EnvSource
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces import Arrays


class BatchedEnv(EnvBase):
    """One env for each seed, for use with any TorchRL collector.

    It replaces `GymWrapper`, which fails on vector wrappers and drops `Discrete.start`, and `SerialEnv`,
    which builds a TensorDict for each env at each step.
    """

    def __init__(self, source: EnvSource, seeds: Sequence[int], first_index: int = 0) -> None:
        batch, size = EnvBatch(source, seeds, first_index), len(seeds)
        super().__init__(batch_size=torch.Size([size]))
        self._batch = batch
        first = self._tensordict(self._batch.observations)
        leaves = {key: Unbounded(value.shape, dtype=value.dtype) for key, value in first.items()}
        flag = Categorical(2, (size, 1), dtype=torch.bool)
        self.observation_spec = Composite(**leaves, is_init=flag.clone(), shape=(size,))
        shape = (size, batch.spaces.action_width)
        is_discrete = not batch.spaces.continuous
        self.action_spec = MultiCategorical(batch.spaces.choices, shape) if is_discrete else Unbounded(shape)
        self.reward_spec = Unbounded((size, 1))
        ends = {key: flag.clone() for key in ("done", "terminated", "truncated")}
        self.done_spec = Composite(ends, shape=(size,))

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: object) -> TensorDict:
        asked = None if tensordict is None else tensordict.get("_reset", None)
        wanted = np.ones(self._batch.size, bool) if asked is None else asked.numpy().reshape(-1)
        # An env that ended was reset in that step, and a second reset would skip an episode.
        self._batch.reset(dict.fromkeys(np.flatnonzero(wanted & ~self._batch.is_init).tolist()))
        return self._tensordict({**self._batch.observations, "is_init": self._batch.is_init[:, None]})

    def _step(self, tensordict: TensorDict) -> TensorDict:
        step = self._batch.step(tensordict["action"].numpy())
        columns = {
            "reward": step.rewards,
            "terminated": step.terminated,
            "truncated": step.truncated,
            "done": step.terminated | step.truncated,
            "is_init": np.zeros_like(step.terminated),
        }
        return self._tensordict(step.observations | {key: array[:, None] for key, array in columns.items()})

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._batch.reset({row: derive_seed(seed, Stream.ENV, row) for row in range(self._batch.size)})

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._batch.close()
        super().close(raise_if_closed=raise_if_closed)

    def _tensordict(self, arrays: Arrays) -> TensorDict:
        return TensorDict({key: torch.from_numpy(array) for key, array in arrays.items()}, self.batch_size)
