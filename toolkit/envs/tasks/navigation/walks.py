"""Episodes of `toolkit/Rooms-v0`, any number of them side by side."""

import functools
import os
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from toolkit.config.fields import Setting, flag
from toolkit.envs.tasks.navigation.folders import held_out_files, named_targets, scene_files
from toolkit.envs.tasks.navigation.glimpses import GLIMPSE_SHAPE, disguised, glimpses_of, random_hues
from toolkit.envs.tasks.navigation.scenes import COLLISION_REWARD, GOAL_REWARD, STEP_REWARD, Scene, load_scene
from toolkit.envs.tasks.navigation.scoring import figures
from toolkit.errors import InputError

NO_ACTION = 4
_IN_A_MIRROR = np.array([0, 2, 1, 3])  # the turns swap


class Episode(NamedTuple):
    scene: Scene
    start: int
    target: int


class Walks:
    """The keywords are the task's. States are numbered through all the scenes."""

    def __init__(
        self,
        size: int,
        scenes: str | os.PathLike | None = None,
        targets: Sequence[str] | str = (),
        held_out_targets: float = 0.1,
        nearer: float = 1.0,
        disguise: bool = True,
    ) -> None:
        share = _argument(Setting("held_out_targets", float, None, least=0, most=0.9), held_out_targets)
        self._nearer = _argument(Setting("nearer", float, None, least=0), nearer)
        self._disguises = _argument(Setting("disguise", bool, None), disguise)
        self._has_named_targets = bool(targets)
        trained = scene_files(scenes)
        held_out = held_out_files(trained)
        self._unseen = {load_scene(file) for file in held_out.values()}
        if named := named_targets(trained | held_out, targets):
            self._every_target = {s: np.array([t for own, t in named if own is s]) for s, _ in named}
            self._trained_targets = self._every_target
            for scene, target in named:
                scene.starts(target)  # refuses one that cannot be reached
        else:
            rooms = [load_scene(file) for file in (trained | held_out).values()]
            self._every_target = {scene: scene.targets for scene in rooms}
            self._trained_targets = {s: _trained_targets(s, share) for s in rooms if s not in self._unseen}
        self._offer(self._trained_targets)
        self._glimpses, self._graph, self._first = _atlas(tuple(self._every_target))

        picture = Box(0, 255, GLIMPSE_SHAPE, np.uint8)
        self.observation_space = Dict(view=picture, goal=picture, last_action=Discrete(NO_ACTION + 1))
        self.action_space = Discrete(4)
        self.episodes: dict[int, Episode] = {}
        self._state, self._offset, self._last_action = np.zeros((3, size), np.int64)
        self.steps, self._collisions, self._shortest = np.zeros((3, size), np.int64)
        self._steps_to_go = np.zeros((size, max(len(scene.graph) for scene in self._first)), np.int32)
        self._hues, self._is_mirrored = np.zeros((size, 3, 3), np.float32), np.zeros(size, bool)
        self._goal = np.zeros((size, *GLIMPSE_SHAPE), np.uint8)

    def use_for_evaluation(self) -> None:
        """Every target of every room, as it really looks, and no reward but the task's."""
        self._nearer, self._disguises = 0.0, False
        self._offer(self._every_target)

    def restart(self, row: int, generator: np.random.Generator) -> None:
        scene, targets = self._offered[generator.integers(len(self._offered))]
        target = int(targets[generator.integers(len(targets))])
        steps_to_go = self._steps_to_go[row, : len(scene.graph)] = scene.distance[:, target]
        start = int(generator.choice(np.flatnonzero(steps_to_go > 0)))
        self.episodes[row], self._offset[row] = Episode(scene, start, target), self._first[scene]
        self._state[row], self._shortest[row] = self._offset[row] + start, steps_to_go[start]
        self.steps[row], self._collisions[row], self._last_action[row] = 0, 0, NO_ACTION
        self._hues[row] = random_hues(generator) if self._disguises else np.eye(3)
        self._is_mirrored[row] = self._disguises and generator.random() < 0.5
        self._goal[row] = self._seen_at(self._offset[[row]] + target, [row])[0]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rewards to train on, the task's own, and who has arrived."""
        before = self._distances()
        there = self._graph[self._state, np.where(self._is_mirrored, _IN_A_MIRROR[actions], actions)]
        collided = there < 0
        self._state, self._last_action[:] = np.where(collided, self._state, there), actions
        self.steps += 1
        self._collisions += collided
        after = self._distances()
        rewards = np.where(after == 0, GOAL_REWARD, np.where(collided, COLLISION_REWARD, STEP_REWARD))
        gained = np.where((before < 0) | (after < 0), 0, before - after)  # a door may lead only one way
        return rewards + self._nearer * gained, rewards, after == 0

    def observations(self, rows: np.ndarray | slice = slice(None)) -> dict[str, np.ndarray]:
        return {
            "view": self._seen_at(self._state[rows], rows),
            "goal": self._goal[rows].copy(),
            "last_action": self._last_action[rows].copy(),
        }

    def state(self, row: int) -> int:
        """Its number in its own scene."""
        return int(self._state[row] - self._offset[row])

    def figures(self, row: int) -> dict[str, float]:
        counts = (int(column[row]) for column in (self._shortest, self.steps, self._collisions))
        shortest, taken, collisions = counts
        return figures(shortest, taken, collisions, self.state(row) == self.episodes[row].target)

    def kind(self, row: int) -> str:
        scene, _, target = self.episodes[row]
        if self._has_named_targets:  # training plays these too, wherever they are
            return "named targets"
        if scene in self._unseen:
            return "held-out rooms"
        return "other targets" if target in self._trained_targets[scene] else "held-out targets"

    def _offer(self, targets: dict[Scene, np.ndarray]) -> None:
        self._offered = list(targets.items())

    def _distances(self) -> np.ndarray:
        return self._steps_to_go[np.arange(len(self._state)), self._state - self._offset]

    def _seen_at(self, states: np.ndarray, rows: np.ndarray | slice | list[int]) -> np.ndarray:
        return disguised(self._glimpses[states], self._hues[rows], self._is_mirrored[rows])


def _argument(setting: Setting, value: Any) -> Any:
    try:
        return setting.check(value)
    except InputError as error:
        raise InputError(str(error).replace(flag(setting.name), f"In --env-kwargs, {setting.name}")) from None


@functools.lru_cache(maxsize=1_024)
def _trained_targets(scene: Scene, held_out_share: float) -> np.ndarray:
    """A place is held out with all its headings. The scene's name decides which, and no seed does."""
    places = np.unique(scene.location[scene.targets], axis=0, return_inverse=True)[1].ravel()
    order = np.random.default_rng(zlib.crc32(os.fsencode(scene.path.stem))).permutation(places.max() + 1)
    return scene.targets[order[places] >= int(held_out_share * len(order))]


@functools.lru_cache(maxsize=2)
def _atlas(scenes: tuple[Scene, ...]) -> tuple[np.ndarray, np.ndarray, dict[Scene, int]]:
    """Every state's glimpse and moves, and the number of each scene's first."""
    sizes = [len(scene.graph) for scene in scenes]
    first = dict(zip(scenes, np.cumsum([0, *sizes[:-1]]).tolist(), strict=True))
    graph = np.concatenate([np.where(scene.graph < 0, -1, scene.graph + first[scene]) for scene in scenes])
    return np.concatenate([glimpses_of(scene) for scene in scenes]), graph, first
