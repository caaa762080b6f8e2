"""A PettingZoo env in which the agents take turns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.envs.adapters.conforming import as_numpy, takes
from toolkit.envs.adapters.from_pettingzoo import agent_spaces, checked_reward
from toolkit.envs.adapters.turns import Turns
from toolkit.errors import InputError
from toolkit.spaces import MASK
from toolkit.spaces.game import GameSpaces

_PERFECT_INFORMATION = ("tictactoe_v", "connect_four_v", "chess_v", "go_v")  # PettingZoo's own do not say
_MARKS = "XOABCDEF"


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "agent_iter")


class FromAEC(Turns):
    def __init__(self, env: Any, spaces: GameSpaces | None, ignore_keys: Sequence[str], trains: bool) -> None:
        self._env, self._takes_seed = env, takes(env.reset, "seed")
        self.metadata = {"render_modes": []} | dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        super().__init__(spaces or self._spaces_of(ignore_keys), trains)
        self._seats = {agent: seat for seat, agent in enumerate(self.spaces.ids)}
        self._own = list(self.spaces.seats.values())

    def _spaces_of(self, ignore_keys: Sequence[str]) -> GameSpaces:
        self._reset(0)
        is_known = str(self.metadata.get("name")).startswith(_PERFECT_INFORMATION)
        is_perfect = self.metadata.get("perfect_information", is_known)
        return GameSpaces(agent_spaces(self._env, self._env.infos, ignore_keys), not is_perfect)

    def _reset(self, seed: int) -> None:
        self._env.reset(**{"seed": seed} if self._takes_seed else {})

    def begin(self) -> None:
        self._reset(int(self.np_random.integers(2**31)))
        self._was_cut, self._info = False, dict[str, Any]()
        if not self._find_mover():
            raise InputError("No agent is to move after reset(). Set agents and agent_selection there.")

    def move(self, action: int) -> tuple[Sequence[float], bool, bool]:
        env, agent, rewards = self._env, self.spaces.ids[self.mover], self._zeros
        if self.is_closing:
            self._info = {}
            self._retire(agent)
        else:
            self._play(action)
            paid, ended = env.rewards, env.terminations
            rewards = [checked_reward(own, paid.get(own, 0.0)) for own in self._seats]
            self.is_out = [
                float(was or ended.get(own, 0)) for own, was in zip(self._seats, self.is_out, strict=True)
            ]
            self._info = env.infos.get(agent) or {}
            is_unpaid = any(self.is_out) and not (any(rewards) or any(self.returns))
            if is_unpaid and any(getattr(env, "_cumulative_rewards", {}).values()):
                raise InputError(
                    "The env pays through _cumulative_rewards alone. Put each step's rewards in "
                    "self.rewards, and then call self._accumulate_rewards()."
                )
        is_over = not self._find_mover()
        return rewards, is_over and not self._was_cut, is_over and self._was_cut

    def _play(self, action: int) -> None:
        own = self._own[self.mover]
        try:
            self._env.step(action + int(own.action_space.start))  # type: ignore[attr-defined]
        except Exception as error:
            if not own.masked:
                error.add_note(f"If the move {self.move_name(action)} was illegal, give an action_mask.")
            raise

    def _find_mover(self) -> bool:
        """Past the agents that have finished. In training, one that was cut has a closing turn."""
        env = self._env
        while (agents := env.agents) and not all(map(env.terminations.get, agents)):
            if (agent := env.agent_selection) not in self._seats:
                raise InputError(f"agent_selection is {agent!r}, which is not in the env's possible_agents.")
            if not env.terminations[agent]:
                self.mover, self.is_closing = self._seats[agent], bool(env.truncations[agent])
                self._was_cut |= self.is_closing
                if self.trains or not self.is_closing:
                    return True
                if all(env.terminations[own] or env.truncations[own] for own in agents):
                    break
            self._retire(agent)
        return False

    def _retire(self, agent: Any) -> None:
        self._env.step(None)
        if agent in self._env.agents:
            raise InputError(
                f"{agent} has finished, and step(None) left it in agents. For such an agent, have step call "
                "self._was_dead_step(action) and return."
            )

    def view(self) -> tuple[Any, np.ndarray]:
        agent, own = self.spaces.ids[self.mover], self._own[self.mover]
        seen, mask = as_numpy(self._env.observe(agent)), np.zeros(self.spaces.choices[0], bool)
        given = (seen if own.mask_in_observation else self._env.infos.get(agent) or {}).get(MASK)
        if given is not None and not own.masked:
            raise InputError(f"{agent} gave an action mask, and no agent did at reset(). Give one there.")
        mask[: own.choices[0]] = True if given is None or self.is_closing else own.mask_row(as_numpy(given))
        return seen, mask

    def numbers(self) -> dict[str, Any]:
        return {name: value for name, value in self._info.items() if name != MASK}

    def text(self, seat: int, shows_all: bool = False) -> str:
        if "ansi" in self.metadata["render_modes"] and (shows_all or not self.spaces.is_hidden):
            bare = getattr(self._env, "unwrapped", self._env)
            bare.render_mode = "ansi"
            return str(bare.render())
        seen = self._env.observe(self.spaces.ids[seat])
        return "\n".join(_shown(leaf.path, leaf.read(seen)) for leaf in self._own[seat].leaves)

    def move_name(self, action: int) -> str:
        return str(action + int(self._own[self.mover].action_space.start))  # type: ignore[attr-defined]

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()


def _shown(path: tuple[Any, ...], values: np.ndarray) -> str:
    """A board with a plane for each kind of piece is drawn, with X for the first."""
    is_board = values.ndim == 3 and values.shape[-1] <= len(_MARKS) and np.isin(values, (0, 1)).all()
    if is_board and values.sum(-1).max() <= 1:
        marks = np.where(values.any(-1), np.array(list(_MARKS))[values.argmax(-1)], ".")
        return "\n".join(" ".join(row) for row in marks)
    return f"{'/'.join(map(str, path)) or 'observation'}: {values}"
