"""`toolkit/Rooms-v0`: navigation to a new target in each episode, from small pictures."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from toolkit.envs.scores import TASK_REWARD
from toolkit.envs.tasks.navigation.drawing import Drawn, draw_paths
from toolkit.envs.tasks.navigation.scoring import random_figures
from toolkit.envs.tasks.navigation.walks import Walks

_DRAWN_EPISODES = 9


class Rooms(Drawn):
    """Actions: forward, turn right, turn left, back. docs/navigation.md has the keywords."""

    def __init__(self, render_mode: str | None = None, **task: Any) -> None:
        self.render_mode, self._walks = render_mode, Walks(1, **task)
        self.observation_space, self.action_space = self._walks.observation_space, self._walks.action_space
        self._evaluation_limit: int | None = None

    def use_for_evaluation(self, step_limit: int | None) -> None:
        """Also adds a random walk's figures to `info`, and those of the episode's kind and distance."""
        self._evaluation_limit = step_limit
        self._walks.use_for_evaluation()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._walks.restart(0, self.np_random)
        self._scene, start, self._target = self._walks.episodes[0]
        self._trail = [start]
        return self._observation(), {}

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        [reward], [task_reward], [arrived] = self._walks.step(np.array([action]))
        self._trail.append(self._walks.state(0))
        info = self._walks.figures(0)  # at every step, because a time limit may end the episode at any
        if self._evaluation_limit:
            info |= random_figures(self._scene, self._trail[0], self._target, self._evaluation_limit)
            kind = self._walks.kind(0)
            groups = (kind, f"{kind}, {_how_far(info['shortest_path'])}")
            info |= {f"{name}/{group}": value for name, value in info.items() for group in groups}
        info[TASK_REWARD] = float(task_reward)
        return self._observation(), float(reward), bool(arrived), False, info

    @staticmethod
    def draw_episodes(envs: Sequence["Rooms"], file: IO[bytes]) -> None:
        draw_paths([(env._scene, env._target, [env._trail]) for env in envs[:_DRAWN_EPISODES]], file)

    def _observation(self) -> dict[str, Any]:
        return {key: rows[0] for key, rows in self._walks.observations().items()}


class ManyRooms(VectorEnv):
    """The same for `--vectorized`, where a step of all the envs is a few table look-ups."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, max_episode_steps: int, **task: Any) -> None:
        self.num_envs, self._limit, self._walks = num_envs, max_episode_steps, Walks(num_envs, **task)
        self.single_observation_space = self._walks.observation_space
        self.single_action_space = self._walks.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        for row in range(self.num_envs):
            self._walks.restart(row, self.np_random)
        return self._walks.observations(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        walks = self._walks
        rewards, task_rewards, arrived = walks.step(np.asarray(actions))
        is_cut, shown = walks.steps >= self._limit, walks.observations()
        info: dict[str, Any] = {TASK_REWARD: task_rewards}
        if len(ended := np.flatnonzero(arrived | is_cut)):
            info |= {"final_obs": {key: rows.copy() for key, rows in shown.items()}, "final_info": {}}
            for row in ended.tolist():
                for name, value in walks.figures(row).items():
                    info["final_info"].setdefault(name, np.zeros(self.num_envs))[row] = value
                walks.restart(row, self.np_random)
            for key, rows in walks.observations(ended).items():
                shown[key][ended] = rows
            info["_final_obs"] = info["_final_info"] = arrived | is_cut
        return shown, rewards, arrived, is_cut, info


def _how_far(shortest: float) -> str:
    return "near" if shortest <= 8 else "middling" if shortest <= 16 else "far"
