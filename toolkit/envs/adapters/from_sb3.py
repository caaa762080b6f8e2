"""A Stable-Baselines3 `VecEnv` as a Gymnasium vector env. SB3 itself is not imported."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from toolkit.envs.scores import NORMALIZED, TASK_REWARD
from toolkit.errors import InputError


def is_vec_env(env: Any) -> bool:
    return not isinstance(env, VectorEnv) and all(hasattr(env, name) for name in ("step_wait", "num_envs"))


class VectorFromSB3(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: Any) -> None:
        if getattr(env, "norm_obs", False) and getattr(env, "training", False):
            env.close()
            raise InputError(NORMALIZED.replace("Gymnasium's NormalizeObservation", "VecNormalize"))
        self.venv, self.num_envs, self.render_mode = env, env.num_envs, getattr(env, "render_mode", None)
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self._unscaled = getattr(env, "get_original_reward", None)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.venv.seed(seed % (2**31 - self.num_envs))
        return self.venv.reset(), self._joined(self._first_infos())

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observations, rewards, ended, given = self.venv.step(actions)
        infos, truncated = [dict(info) for info in given], np.zeros(self.num_envs, bool)
        for row, info in enumerate(infos):
            is_cut = info.pop("TimeLimit.truncated", False)
            if ended[row]:
                if is_cut and "terminal_observation" not in info:
                    raise InputError("The VecEnv cut an episode and gave no info['terminal_observation'].")
                final = info.pop("terminal_observation", _row(observations, row))
                first = self._first_infos()
                infos[row] = {**(first[row] if first else {}), "final_obs": final, "final_info": info}
                truncated[row] = is_cut
        score = {TASK_REWARD: self._unscaled()} if self._unscaled else {}
        return (
            observations,
            rewards,
            np.asarray(ended, bool) & ~truncated,
            truncated,
            self._joined(infos) | score,
        )

    def render(self) -> Any:
        return self.venv.get_images()

    def close_extras(self, **kwargs: Any) -> None:
        self.venv.close()

    def _first_infos(self) -> list[dict]:
        """Each of SB3's wrappers has a list of its own, which stays empty."""
        return getattr(getattr(self.venv, "unwrapped", self.venv), "reset_infos", [])

    def _joined(self, infos: list[dict]) -> dict:
        joined: dict[str, Any] = {}
        for row, info in enumerate(infos):
            for key, value in info.items():  # Gymnasium's own merging would cast to the first value's type
                joined.setdefault(key, [None] * self.num_envs)[row] = value
                joined.setdefault(f"_{key}", np.zeros(self.num_envs, bool))[row] = True
        return joined


def _row(observations: Any, row: int) -> Any:
    return (
        {k: _row(v, row) for k, v in observations.items()}
        if isinstance(observations, dict)
        else observations[row]
    )
