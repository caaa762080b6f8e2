"""The navigation task as a batched TorchRL env, whose step is a few table look-ups."""

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from toolkit.envs.tasks.navigation.scenes import COLLISION_REWARD, GOAL_REWARD, HISTORY, STEP_REWARD, Scene

_INFO = ("success", "spl", "path_length", "collisions", "shortest_path")


class NavigationOnDevice(EnvBase):
    """States are numbered through all the scenes. `heads` is the scene's index for each of `pairs`."""

    def __init__(
        self,
        pairs: Sequence[tuple[Scene, int]],
        heads: Sequence[int],
        limit: int | None,
        size: int,
        device: torch.device,
    ) -> None:
        super().__init__(device=device, batch_size=torch.Size([size]))
        scenes = list(dict.fromkeys(scene for scene, _ in pairs))
        first = dict(zip(scenes, np.cumsum([0, *(len(scene.graph) for scene in scenes[:-1])]), strict=True))
        starts = [(scene.starts(target), scene, target) for scene, target in pairs]

        def table(parts: Sequence[np.ndarray | list]) -> Tensor:
            return torch.tensor(np.concatenate(parts), device=device)

        self._features = table([scene.features for scene in scenes]).float()
        self._graph = table([np.where(scene.graph < 0, -1, scene.graph + first[scene]) for scene in scenes])
        # One row for each way that an episode can begin: its start, target, scene and shortest path.
        self._beginnings = table(
            [
                [
                    (state + first[scene], target + first[scene], head, scene.distance[state, target])
                    for state in states
                ]
                for (states, scene, target), head in zip(starts, heads, strict=True)
            ]
        )
        self._counts = table([[len(states) for states, _, _ in starts]])
        self._offsets = self._counts.cumsum(0) - self._counts
        self._limit, self._generator = limit or 2**62, torch.Generator(device)
        self._begun = torch.zeros(size, 4, dtype=torch.int64, device=device)
        self._recent = torch.zeros(size, HISTORY, dtype=torch.int64, device=device)
        self._steps, self._collisions = torch.zeros(2, size, dtype=torch.int64, device=device)
        stack = Unbounded((size, self._features.shape[1], HISTORY))
        info = Composite({name: Unbounded((size,)) for name in _INFO}, shape=(size,))
        scene_spec = Categorical(max(heads) + 1, (size,))
        self.observation_spec = Composite(
            history=stack, goal=stack.clone(), scene=scene_spec, info=info, shape=(size,)
        )
        self.action_spec, self.reward_spec = Categorical(4, (size,)), Unbounded((size, 1))
        ends = {
            key: Categorical(2, (size, 1), dtype=torch.bool) for key in ("done", "terminated", "truncated")
        }
        self.done_spec = Composite(ends, shape=(size,))

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """Upstream's asks whether any env has ended, which makes the host wait for the device."""
        stepped = self.step(tensordict)
        self._restart(stepped["next", "done"].squeeze(1))
        return stepped, self._observation()

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: object) -> TensorDict:
        asked = None if tensordict is None else tensordict.get("_reset", None)
        self._restart(torch.ones_like(self._steps, dtype=torch.bool) if asked is None else asked.squeeze(1))
        return self._observation()

    def _step(self, tensordict: TensorDict) -> TensorDict:
        here = self._recent[:, -1]
        there = self._graph[here, tensordict["action"]]
        collided, arrived = there < 0, there == self._begun[:, 1]
        self._recent = torch.cat([self._recent[:, 1:], torch.where(collided, here, there)[:, None]], 1)
        self._steps, self._collisions = self._steps + 1, self._collisions + collided
        reward = torch.where(arrived, GOAL_REWARD, torch.where(collided, COLLISION_REWARD, STEP_REWARD))
        cut = self._steps >= self._limit
        columns = {"reward": reward, "terminated": arrived, "truncated": cut, "done": arrived | cut}
        return self._observation().update({key: column[:, None] for key, column in columns.items()})

    def _set_seed(self, seed: int | None) -> None:
        self._generator.manual_seed(seed or 0)

    def _restart(self, rows: Tensor) -> None:
        draws = torch.randint(2**62, (2, len(rows)), generator=self._generator, device=rows.device)
        pair = draws[0] % len(self._counts)
        drawn = self._beginnings[self._offsets[pair] + draws[1] % self._counts[pair]]
        self._begun = torch.where(rows[:, None], drawn, self._begun)
        self._recent = torch.where(rows[:, None], drawn[:, :1], self._recent)
        self._steps, self._collisions = self._steps * ~rows, self._collisions * ~rows

    def _observation(self) -> TensorDict:
        _, target, scene, shortest = self._begun.unbind(1)
        arrived = self._recent[:, -1] == target
        spl = arrived * shortest / torch.maximum(self._steps, shortest)
        numbers = zip(_INFO, (arrived, spl, self._steps, self._collisions, shortest), strict=True)
        entries = {
            "history": self._features[self._recent].transpose(1, 2).contiguous(),
            "goal": self._features[target].unsqueeze(2).repeat(1, 1, HISTORY),
            "scene": scene,
            "info": {name: values.float() for name, values in numbers},
        }
        return TensorDict(entries, self.batch_size, self.device)
