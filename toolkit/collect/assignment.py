"""Which of a run's envs a collector or a worker steps, and with what seeds."""

import dataclasses
import multiprocessing
from collections.abc import Callable, Sequence

import numpy as np

from toolkit.collect.positions import Positions
from toolkit.config.base import BaseConfig
from toolkit.envs import EnvSource
from toolkit.envs.batch import EnvBatch
from toolkit.envs.vector import make_batch
from toolkit.errors import notice
from toolkit.graphs.gpu import GpuOptions
from toolkit.models.distribution import uniform_actions
from toolkit.parallel import Ranks
from toolkit.parallel.isolation import seed_globals
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.spaces import Spaces


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Which of a run's envs to step. Seeds follow an env's index, not the process that holds it."""

    source: EnvSource
    indices: range
    steps: int
    gamma: float
    seed: int
    reward_clip: float | None = None
    gpu: GpuOptions = GpuOptions()
    frames_done: int = 0
    positions: Positions | None = None
    batch_frames: int = 0  # over all workers and ranks
    random_frames: int = 0

    @classmethod
    def for_learner(
        cls, source: EnvSource, config: BaseConfig, ranks: Ranks, random_frames: int = 0
    ) -> "Assignment":
        if ranks.rank == 0:
            for sentence in source.transform_warnings(ranks.size):
                notice(f"warning: {sentence}")
        indices = range(ranks.rank * config.envs, (ranks.rank + 1) * config.envs)
        gpu = GpuOptions(
            pin_memory=config.pin_memory,
            cuda_graphs=config.cuda_graphs,
            compiles=config.compile != "off",
            may_leave_card=config.device == "auto",
            reports=ranks.rank == 0,
        )
        return cls(
            source,
            indices,
            config.steps,
            config.gamma,
            config.seed,
            getattr(config, "reward_clip", None),
            gpu,
            batch_frames=config.envs * config.steps * ranks.size,
            random_frames=random_frames,
        )

    def after(self, frames: int, positions: Positions | None = None) -> "Assignment":
        return dataclasses.replace(self, frames_done=frames, positions=positions)

    def split(self, parts: int) -> list["Assignment"]:
        edges = [len(self.indices) * part // parts for part in range(parts + 1)]
        shares = (self.indices[edges[part] : edges[part + 1]] for part in range(parts))
        options = [self.gpu, *[self.gpu._replace(reports=False)] * (parts - 1)]
        pairs = zip(shares, options, strict=True)
        return [dataclasses.replace(self, indices=share, gpu=gpu) for share, gpu in pairs]

    def seeds(self, stream: Stream) -> list[int]:
        # With the frame count in them, a resumed run does not play its first episodes again.
        return [derive_seed(self.seed, stream, index, self.frames_done) for index in self.indices]

    def make_envs(self, make: Callable[..., EnvBatch] = make_batch) -> EnvBatch:
        if multiprocessing.parent_process():  # for draws that no env's own stream takes
            seed_globals(self.seeds(Stream.GLOBAL)[0])
        # What an env draws as it is made, such as a maze, is the same again on resume.
        made_with = self.after(0).seeds(Stream.GLOBAL)
        return make(self.source, self.seeds(Stream.ENV), self.indices.start, made_with)


class RandomStart:
    """Uniformly random actions, in the batches that begin within a run's first `random_frames`."""

    def __init__(
        self, assignment: Assignment, spaces: Spaces, generators: Sequence[np.random.Generator]
    ) -> None:
        self._spaces, self._generators = spaces, generators
        self._frames_left = assignment.random_frames - assignment.frames_done
        self._batch_frames = assignment.batch_frames

    @property
    def is_on(self) -> bool:
        return self._frames_left > 0

    def actions(self, count: int, masks: np.ndarray | None) -> np.ndarray:
        """`count` rows, an equal share from each generator."""
        share = count // len(self._generators)
        rows = []
        for index, generator in enumerate(self._generators):
            own = None if masks is None else masks[index * share : (index + 1) * share]
            rows.append(uniform_actions(self._spaces, generator, share, own))
        return np.concatenate(rows)

    def end_batch(self) -> None:
        self._frames_left -= self._batch_frames
