"""`toolkit/Catch-v0`: a small task that can be solved only from pixels."""

from typing import Any

import gymnasium
import numpy as np

_CELLS, _PIXELS = 16, 2
_BALL, _PADDLE = (255, 160, 0), (0, 160, 255)


class Catch(gymnasium.Env):
    """A ball falls for 15 steps. Move the paddle left (0), not at all (1) or right (2) to be under it.

    The last step pays 1 for a catch and -1 for a miss. Every ball can be caught.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(
            0, 255, (3, _CELLS * _PIXELS, _CELLS * _PIXELS), np.uint8
        )
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._row, self._column = 0, int(self.np_random.integers(_CELLS))
        self._paddle = int(self.np_random.integers(1, _CELLS - 1))
        return self._picture(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._paddle = min(max(self._paddle + int(action) - 1, 1), _CELLS - 2)
        self._row += 1
        if self._row < _CELLS - 1:
            return self._picture(), 0.0, False, False, {}
        caught = abs(self._column - self._paddle) <= 1
        return self._picture(), 1.0 if caught else -1.0, True, False, {"success": caught}

    def render(self) -> Any:
        return self._picture().transpose(1, 2, 0)

    def _picture(self) -> np.ndarray:
        cells = np.zeros((_CELLS, _CELLS, 3), np.uint8)
        cells[-1, self._paddle - 1 : self._paddle + 2] = _PADDLE
        cells[self._row, self._column] = _BALL
        return cells.transpose(2, 0, 1).repeat(_PIXELS, 1).repeat(_PIXELS, 2)
