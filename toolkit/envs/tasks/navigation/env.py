"""`toolkit/Navigation-v0`: reach the place from which a target picture was taken."""

import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import gymnasium
import numpy as np

from toolkit.envs.tasks.navigation.drawing import Drawn, draw_paths
from toolkit.envs.tasks.navigation.folders import named_targets, scene_files
from toolkit.envs.tasks.navigation.in_tensors import NavigationOnDevice
from toolkit.envs.tasks.navigation.scenes import (
    COLLISION_REWARD,
    GOAL_REWARD,
    HISTORY,
    STEP_REWARD,
    Scene,
    load_scene,
)
from toolkit.envs.tasks.navigation.scoring import figures, random_figures
from toolkit.errors import InputError


class Navigation(Drawn):
    """Actions: forward, turn right, turn left, back. Each episode draws one of the (scene, target) pairs.

    `targets` is a list like `["bathroom_02:26,37"]`, or else `targets_per_scene` are spread over each scene.
    """

    def __init__(
        self,
        scenes: str | os.PathLike | None = None,
        targets: Sequence[str] | str = (),
        targets_per_scene: int = 3,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = render_mode
        files = scene_files(scenes)
        self._pairs = named_targets(files, targets) or _spread_targets(files, targets_per_scene)
        self._starts = [scene.starts(target) for scene, target in self._pairs]
        # Counted over the folder, so a scene keeps its head of the network whichever targets are named.
        paths = [file.absolute() for file in files.values()]
        self._heads = [paths.index(scene.path) for scene, _ in self._pairs]
        widths = {str(scene.path): scene.features.shape[1] for scene, _ in self._pairs}
        if len(set(widths.values())) > 1:
            raise InputError(f"The scenes' feature widths disagree: {widths}.")
        stack = gymnasium.spaces.Box(-np.inf, np.inf, (max(widths.values()), HISTORY))
        scene = gymnasium.spaces.Discrete(len(files))
        self.observation_space = gymnasium.spaces.Dict({"history": stack, "goal": stack, "scene": scene})
        self.action_space = gymnasium.spaces.Discrete(4)
        self._evaluation_limit: int | None = None
        self._trails: deque[tuple[int, list[int]]] = deque(maxlen=32)

    def use_for_evaluation(self, step_limit: int | None) -> None:
        """Adds a random walk's figures, and those of each target, to `info`."""
        self._evaluation_limit = step_limit

    def on_device(self, size: int, device: Any, step_limit: int | None) -> NavigationOnDevice:
        """For `--collector device`: `size` of these as one TorchRL env."""
        return NavigationOnDevice(self._pairs, self._heads, step_limit, size, device)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._pair = int(self.np_random.integers(len(self._pairs)))
        self._scene, self._target = self._pairs[self._pair]
        self._trail = [int(self.np_random.choice(self._starts[self._pair]))]
        self._trails.append((self._pair, self._trail))
        self._history, self._goal = (
            np.tile(self._feature(s), HISTORY) for s in (self._trail[0], self._target)
        )
        self._collisions = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        state = int(self._scene.graph[self._trail[-1], action])
        collided = state < 0
        self._collisions += collided
        self._trail.append(self._trail[-1] if collided else state)
        self._history = np.concatenate([self._history[:, 1:], self._feature(self._trail[-1])], 1)
        arrived = state == self._target
        reward = GOAL_REWARD if arrived else COLLISION_REWARD if collided else STEP_REWARD
        return self._observation(), reward, arrived, False, self._info(arrived)

    @staticmethod
    def draw_episodes(envs: Sequence["Navigation"], file: IO[bytes]) -> None:
        trails = [trail for env in envs for trail in env._trails]
        draw_paths(
            [(*pair, [t for i, t in trails if i == index]) for index, pair in enumerate(envs[0]._pairs)], file
        )

    def _feature(self, state: int) -> np.ndarray:
        return np.asarray(self._scene.features[state], np.float32)[:, None]

    def _observation(self) -> dict[str, Any]:
        return {"history": self._history.copy(), "goal": self._goal.copy(), "scene": self._heads[self._pair]}

    def _info(self, arrived: bool) -> dict[str, float]:
        """At every step, because a time limit may end the episode at any of them."""
        start, taken = self._trail[0], len(self._trail) - 1
        shortest = int(self._scene.distance[start, self._target])
        info = figures(shortest, taken, self._collisions, arrived)
        if self._evaluation_limit:
            info |= random_figures(self._scene, start, self._target, self._evaluation_limit)
            info |= {f"{name}/{self._scene.path.stem}:{self._target}": value for name, value in info.items()}
        return info


def _spread_targets(files: dict[str, Path], per_scene: int) -> list[tuple[Scene, int]]:
    if not isinstance(per_scene, int) or not 0 < per_scene <= 100_000:
        raise InputError(f"targets_per_scene must be a whole number from 1 to 100,000, not {per_scene!r}.")
    pairs = []
    for scene in map(load_scene, files.values()):
        reachable = scene.targets
        pairs += [
            (scene, int(reachable[len(reachable) * (2 * i + 1) // (2 * per_scene)])) for i in range(per_scene)
        ]
    return list(dict.fromkeys(pairs))
