"""A navigation policy that is given pictures, as a robot's camera takes them."""

import os
from typing import Any

import numpy as np
from PIL import Image

from toolkit.envs.tasks.navigation.features import ViewFeatures
from toolkit.envs.tasks.navigation.scenes import HISTORY
from toolkit.envs.tasks.navigation.views import open_picture
from toolkit.errors import InputError


class PicturePolicy:
    """Wraps what `toolkit.load_policy` gives. `features` is what the run's scenes were made with.

    A picture is an RGB array of uint8, a PIL image or a file, of any size.
    """

    def __init__(self, policy: Any, features: int | str) -> None:
        self._policy, self._features = policy, ViewFeatures(features)
        spaces = getattr(policy.observation_space, "spaces", None)
        if not isinstance(spaces, dict) or "history" not in spaces:
            raise InputError("This policy was not trained on toolkit/Navigation-v0, so it takes no pictures.")
        if (width := spaces["history"].shape[0]) != self._features.width:
            raise InputError(
                f"This policy was trained on {width:,} features, and {features} gives "
                f"{self._features.width:,}. Pass the --features that its scenes were made with."
            )
        self._episode: dict[str, Any] = {}

    def reset(self, goal: Any, scene: int = 0) -> None:
        """Set out for the place where `goal` was taken. `scene` counts the run's scene files from 0."""
        self._episode = {"goal": np.tile(self._column(goal), HISTORY), "scene": scene}
        self._policy.reset()

    def act(self, view: Any, sample: bool = True) -> int:
        """0 is forward, 1 turn right, 2 turn left and 3 back. A greedy agent can get caught in a loop."""
        if not self._episode:
            raise InputError("There is no goal yet. Call reset(goal) first.")
        now = self._column(view)
        before = self._episode.get("history", np.tile(now, HISTORY))
        observation = self._episode | {"history": np.concatenate([before[:, 1:], now], 1)}
        action = int(self._policy.act(observation, sample=sample))
        self._episode = observation
        return action

    def _column(self, picture: Any) -> np.ndarray:
        if isinstance(picture, str | os.PathLike):
            picture = open_picture(os.fspath(picture))
        pixels = np.asarray(picture.convert("RGB") if isinstance(picture, Image.Image) else picture)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise InputError(
                f"A picture is uint8 of shape (height, width, 3), not {pixels.dtype} of shape {pixels.shape}."
            )
        return self._features([pixels]).T
