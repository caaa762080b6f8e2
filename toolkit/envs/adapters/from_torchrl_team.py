"""A batched TorchRL env with several agents, such as VMAS's, as a vector env with `TeamSpaces`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import LazyStackedTensorDict, TensorDict
from torchrl import data
from torchrl.envs import EnvBase, TransformedEnv

from toolkit.envs.adapters.from_torchrl import action_space_of, space_of, values_in
from toolkit.envs.info_numbers import entries
from toolkit.errors import InputError
from toolkit.spaces import MASK, Spaces
from toolkit.spaces.joint import TEAM, TeamSpaces
from toolkit.spaces.layout import has_key


def groups_of(env: EnvBase) -> list[str]:
    """The keys under which its specs have a further dimension, for the agents of a group."""
    nested = [key[0] for key in env.action_keys if isinstance(key, tuple)]
    return [key for key in dict.fromkeys(nested) if env.full_action_spec[key].ndim > env.ndim]


class TeamFromTorchRL(VectorEnv):
    """Every agent acts until the env's episode ends. Entries outside the groups are the critics' state."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, env: EnvBase, size: int, ignore_keys: Sequence[str], reads_state: bool) -> None:
        _require_usable(env, size)
        self._env, self.num_envs = env, size
        self._groups = {group: _names(env, group) for group in groups_of(env)}
        self._action_specs: dict[str, Any] = {}
        observed, agents = env.full_observation_spec_unbatched, {}
        for group, names in self._groups.items():
            for index, name in enumerate(names):
                spec = self._action_specs[name] = env.full_action_spec_unbatched[group][index]["action"]
                own = _space_without(observed[group][index], ["info"])
                ignored = [key for key in ignore_keys if has_key(own, key)]
                agents[name] = Spaces(own, action_space_of(spec), ignored)
        shared = _space_without(observed, [*self._groups, "info", "step_count"])
        self.team = TeamSpaces(agents, shared if reads_state and len(shared) else None)
        self.single_observation_space = self.team.observation_space
        self.single_action_space = self.team.action_space
        self._returns = np.zeros((size, len(agents)))
        self._generators = list(getattr(env, "vmas_random_state", ()))

    @property
    def has_transforms(self) -> bool:
        return isinstance(self._env, TransformedEnv)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        if options:
            rows = torch.as_tensor(options["reset_mask"], device=self._state["done"].device)
            self._state.set("_reset", rows.reshape(self._state["done"].shape))
        with self._own_generators():
            if seed is not None:
                self._env.set_seed(seed)
            self._state: Any = self._env.reset(self._state if options else None)
        self._returns[options["reset_mask"] if options else slice(None)] = 0
        nobody = np.zeros((self.num_envs, len(self.team.agents)), np.float32)
        return self._shown(self._state, rewards=nobody, terminated=nobody, truncated=nobody)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        for group, names in self._groups.items():
            agents = self._state[group].unbind(1)
            acting = [
                own.copy().set("action", self._action(n, actions))
                for n, own in zip(names, agents, strict=True)
            ]
            self._state.set(group, LazyStackedTensorDict.maybe_dense_stack(acting, 1))
        with self._own_generators():
            stepped = self._env.step(self._state)
        after, self._state = stepped["next"], self._env.step_mdp(stepped)
        done = after["done"].numpy(force=True).flatten()
        terminated = after["terminated"].numpy(force=True).flatten() & ~self._is_out_of_time()
        rewards = np.concatenate([self._rewards(after, group, done) for group in self._groups], 1)
        everybody = np.ones_like(rewards)
        ends = {"terminated": terminated, "truncated": done & ~terminated}
        flags = {name: everybody * own[:, None] for name, own in ends.items()}
        observations, info = self._shown(after, rewards=rewards, **flags)
        self._returns += rewards
        for title, names in self.team.groups.items():
            info[f"return_{title}"] = self._returns[:, np.isin(list(self.team.agents), names)].mean(1)
        return observations, rewards.mean(1), terminated, ends["truncated"], info

    def close_extras(self, **kwargs: Any) -> None:
        self._env.close(raise_if_closed=False)

    def _action(self, name: str, actions: Any) -> torch.Tensor:
        spec, action = self._action_specs[name], torch.as_tensor(actions[name])
        action = torch.nn.functional.one_hot(action, spec.n) if type(spec) is data.OneHot else action
        return action.to(spec.device, spec.dtype)

    def _rewards(self, after: TensorDict, group: str, done: np.ndarray) -> np.ndarray:
        if "done" in after[group] and after[group, "done"].numpy(force=True)[~done].any():
            raise InputError(
                f"An agent of {group!r} ended before its env did. Agents that come and go need the env's "
                "PettingZoo form."
            )
        paid = after.get((group, "reward"), None)
        paid = (after["reward"] if paid is None else paid).numpy(force=True).reshape(self.num_envs, -1)
        return np.broadcast_to(paid, (self.num_envs, len(self._groups[group]))).astype(np.float32)

    def _shown(self, step: TensorDict, **signals: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
        """The observations, and an `info` with the means of the agents' numbers."""
        team: dict[str, Any] = {"present": 1 - signals["terminated"] - signals["truncated"], **signals}
        if self.team.state is not None:
            team["state"] = values_in(self.team.state, step)
        observations: dict[str, Any] = {TEAM: team}
        numbers: dict[str, list[np.ndarray]] = {}
        masks = []
        for group, names in self._groups.items():
            for name, own in zip(names, step[group].unbind(1), strict=True):
                agent = self.team.agents[name]
                observations[name] = values_in(agent.observation_space, own)
                masks.append(observations[name].get(MASK, np.ones((self.num_envs, sum(agent.choices)))))
                for key, value in entries(own.get("info", {})):
                    if value.numel() == self.num_envs:
                        numbers.setdefault(key, []).append(value.numpy(force=True).flatten())
        info = {key: np.mean(own, 0) for key, own in numbers.items()}
        if self.team.masked:
            info[MASK] = np.concatenate([mask.reshape(self.num_envs, -1) for mask in masks], 1)
        return observations, info

    def _is_out_of_time(self) -> Any:
        """TorchRL's wrapper reports VMAS's time limit as a termination."""
        if not self._generators or self._env.max_steps is None:
            return np.False_
        return (self._env.steps >= self._env.max_steps).numpy(force=True)

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """All of a process's VMAS envs draw from one stream, so an evaluation would reseed training's."""
        shared = self._env.vmas_random_state if self._generators else []
        shared[:] = self._generators
        try:
            yield
        finally:
            self._generators = list(shared)


def _space_without(spec: Any, keys: Sequence[str]) -> spaces.Dict:
    return spaces.Dict({key: space_of(own) for key, own in spec.items() if key not in keys})


def _names(env: EnvBase, group: str) -> list[str]:
    count = env.full_action_spec[group].shape[1]
    return list((getattr(env, "group_map", None) or {}).get(group) or (f"{group}_{i}" for i in range(count)))


def _require_usable(env: EnvBase, size: int) -> None:
    if tuple(env.batch_size) != (size,) or set(env.action_keys) != {
        (own, "action") for own in groups_of(env)
    }:
        raise InputError(
            "A TorchRL env with several agents must have the batch size (num_envs,), and each group's "
            "actions under (group, 'action')."
        )
