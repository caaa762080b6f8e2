"""`toolkit/Navigation-v0`: reach the place from which a target picture was taken."""

import functools
import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import gymnasium
import numpy as np

from toolkit.envs.tasks.navigation.drawing import draw_paths, draw_progress
from toolkit.envs.tasks.navigation.in_tensors import NavigationOnDevice
from toolkit.envs.tasks.navigation.rooms import default_scenes
from toolkit.envs.tasks.navigation.scenes import (
    COLLISION_REWARD,
    GOAL_REWARD,
    HISTORY,
    STEP_REWARD,
    Scene,
    load_scene,
)
from toolkit.errors import InputError, suggest
from toolkit.files import user_path

_TARGETS = re.compile(r"([^:,;]+?)\s*:\s*(-?\d+(?:,\s*-?\d+)*)[,;]?")


class Navigation(gymnasium.Env):
    """Actions: forward, turn right, turn left, back. Each episode draws one of the (scene, target) pairs.

    `targets` is a list like `["bathroom_02:26,37"]`, or else `targets_per_scene` are spread over each scene.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        scenes: str | os.PathLike | None = None,
        targets: Sequence[str] | str = (),
        targets_per_scene: int = 3,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = render_mode
        folder = default_scenes() if scenes is None else user_path(scenes)
        files = {file.stem: file for file in sorted(folder.glob("[!.]*.[hH]5"))}
        if not files:
            raise InputError(
                f"{folder} holds no .h5 scenes. Check --scenes, or make some with `toolkit scenes`."
            )
        self._pairs = _pairs(
            files, targets.split() if isinstance(targets, str) else targets, targets_per_scene
        )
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

    def render(self) -> Any:
        return self._scene.view(self._trail[-1])

    def draw_frame(self) -> np.ndarray:
        """For `toolkit video`: the agent's view, the target's, and the map."""
        return draw_progress(self._scene, self._target, self._trail)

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
        info = {
            "success": float(arrived),
            "spl": arrived * shortest / max(taken, shortest),
            "path_length": taken,
        }
        info |= {"collisions": self._collisions, "shortest_path": shortest}
        if self._evaluation_limit:
            walk = _random_walk(self._scene, self._target, self._evaluation_limit)
            info |= {name: float(values[start]) for name, values in walk.items()}
            info |= {f"{name}/{self._scene.path.stem}:{self._target}": value for name, value in info.items()}
        return info


def _pairs(files: dict[str, Path], targets: Sequence[str], per_scene: int) -> list[tuple[Scene, int]]:
    pairs = []
    for entry in targets:
        if not (match := _TARGETS.fullmatch(entry)):
            raise InputError(
                f"--targets takes entries like room:26,37, with spaces only between them, not {entry!r}."
            )
        by_lower_case = {own.lower(): own for own in files}
        name = match[1] if match[1] in files else by_lower_case.get(match[1].lower().removesuffix(".h5"))
        if name is None:
            folder = next(iter(files.values())).parent
            raise InputError(f"There is no {folder / match[1]}.h5.{suggest(match[1], files)} Check --scenes.")
        pairs += [(load_scene(files[name]), int(target)) for target in match[2].split(",")]
    if not targets:
        if not isinstance(per_scene, int) or not 0 < per_scene <= 100_000:
            raise InputError(
                f"targets_per_scene must be a whole number from 1 to 100,000, not {per_scene!r}."
            )
        for scene in map(load_scene, files.values()):
            reachable = np.flatnonzero((scene.distance > 0).any(0))
            if not len(reachable):
                raise InputError(f"{scene.path}: every state is unreachable.")
            pairs += [
                (scene, int(reachable[len(reachable) * (2 * i + 1) // (2 * per_scene)]))
                for i in range(per_scene)
            ]
    return list(dict.fromkeys(pairs))


@functools.lru_cache(maxsize=256)
def _random_walk(scene: Scene, target: int, limit: int) -> dict[str, np.ndarray]:
    """What uniformly random actions achieve from each start, computed exactly."""
    states = np.arange(len(scene.graph))
    successors = np.where(scene.graph < 0, states[:, None], scene.graph)
    arrives_now = (states == target).astype(float)
    success, steps, inverse_steps = np.zeros((3, len(states)))
    for step in range(1, limit + 1):
        arrives_now = arrives_now[successors].mean(1)
        arrives_now[target] = 0
        success += arrives_now
        steps += step * arrives_now
        inverse_steps += arrives_now / step
    return {
        "random_success": success,
        "random_spl": scene.distance[:, target] * inverse_steps,
        "random_path_length": steps + (1 - success) * limit,
    }
