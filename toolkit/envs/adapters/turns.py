"""A turn-based game as one Gymnasium env, laid out as `GameSpaces` says."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from toolkit.spaces import MASK
from toolkit.spaces.game import GAME, GameSpaces


class Turns(gymnasium.Env):
    """Each game has a home seat, which the present policy plays. The env's reward is that seat's."""

    def __init__(self, spaces: GameSpaces, trains: bool) -> None:
        self.spaces, self.trains = spaces, trains
        self.observation_space, self.action_space = spaces.observation_space, spaces.action_space
        self._shelves = [spaces.shelves[name] for name in spaces.seats]
        self._figures = [f"return_{name}" for name in spaces.seats]
        self._zeros = [0.0] * len(spaces.seats)
        self.mover, self.is_closing, self.is_out = 0, False, self._zeros

    @abstractmethod
    def begin(self) -> None:
        """Start a game, from `np_random`, and set `mover`."""

    @abstractmethod
    def move(self, action: int) -> tuple[Sequence[float], bool, bool]:
        """Each seat's reward, and whether the game has ended or was cut. It sets the next `mover`."""

    @abstractmethod
    def view(self) -> tuple[Any, np.ndarray]:
        """The mover's observation and mask."""

    @abstractmethod
    def text(self, seat: int, shows_all: bool = False) -> str:
        """The game as a person in that seat may see it. `shows_all` adds what is hidden, if it can."""

    def move_name(self, action: int) -> str:
        return str(action)

    def numbers(self) -> dict[str, Any]:
        """For the `info` of the last move."""
        return {}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        home, draw = self.np_random.random(2).tolist()
        self._home, self._draw = int(home * len(self._zeros)), draw if self.trains else 1.0
        self.returns: Sequence[float] = self._zeros
        self.is_closing, self.is_out = False, self._zeros
        self.begin()
        seen, mask = self.view()
        return self._observation(self._zeros, seen), {MASK: mask}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        rewards, has_ended, is_cut = self.move(int(action))
        if any(rewards):
            self.returns = [total + paid for total, paid in zip(self.returns, rewards, strict=True)]
        if has_ended or is_cut:
            seen, info = None, dict[str, Any](zip(self._figures, self.returns, strict=True))
        else:
            seen, mask = self.view()
            info = {MASK: mask}
        return self._observation(rewards, seen), rewards[self._home], has_ended, is_cut, self.numbers() | info

    def _observation(self, rewards: Sequence[float], seen: Any) -> dict[str, Any]:
        draw = 1.0 if self.mover == self._home else self._draw
        signals = np.array([draw, self.is_closing, *rewards, *self.is_out], np.float32)
        own = {} if seen is None else {self._shelves[self.mover]: seen}
        return self.spaces.blanks | own | {GAME: {"seat": self.mover, "signals": signals}}
