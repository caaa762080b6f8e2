"""A navigation policy that is given pictures, as a robot's camera takes them."""

import os
from typing import Any

import numpy as np
from PIL import Image

from toolkit.envs.tasks.navigation.features import ViewFeatures
from toolkit.envs.tasks.navigation.glimpses import glimpse
from toolkit.envs.tasks.navigation.scenes import HISTORY
from toolkit.envs.tasks.navigation.views import as_shown, open_picture
from toolkit.envs.tasks.navigation.walks import NO_ACTION
from toolkit.errors import InputError


class PicturePolicy:
    """Wraps what `toolkit.load_policy` gives. A picture is an RGB array of uint8, a PIL image or a file.

    For a run on `toolkit/Navigation-v0`, `features` is what its scenes were made with.
    """

    def __init__(self, policy: Any, features: int | str | None = None) -> None:
        if isinstance(policy, str | os.PathLike):
            raise InputError("PicturePolicy takes a policy, and not its run. Pass toolkit.load_policy(run).")
        self._policy, self._episode = policy, dict[str, Any]()
        spaces = getattr(policy.observation_space, "spaces", None)
        if not isinstance(spaces, dict) or not ("history" in spaces or "last_action" in spaces):
            raise InputError(
                "This policy was not trained on toolkit/Rooms-v0 or toolkit/Navigation-v0, so it takes no "
                "pictures."
            )
        self._features = _features_for(spaces["history"].shape[0], features) if "history" in spaces else None

    def reset(self, goal: Any, scene: int = 0) -> None:
        """Set out for the place where `goal` was taken. `scene` picks a head of the siamese network."""
        if self._features:
            self._episode = {"goal": np.tile(self._features([_pixels(goal)]).T, HISTORY), "scene": scene}
        else:
            self._episode = {"goal": glimpse(_pixels(goal)), "last_action": NO_ACTION}
        self._policy.reset()

    def act(self, view: Any, sample: bool = True) -> int:
        """0 is forward, 1 turn right, 2 turn left and 3 back. A greedy agent can get caught in a loop."""
        if not self._episode:
            raise InputError("There is no goal yet. Call reset(goal) first.")
        if self._features:
            now = self._features([_pixels(view)]).T
            before = self._episode.get("history", np.tile(now, HISTORY))
            observation = self._episode | {"history": np.concatenate([before[:, 1:], now], 1)}
        else:
            observation = self._episode | {"view": glimpse(_pixels(view))}
        action = int(self._policy.act(observation, sample=sample))
        self._episode = observation if self._features else observation | {"last_action": action}
        return action


def _features_for(width: int, kind: int | str | None) -> ViewFeatures:
    features = None if kind is None else ViewFeatures(kind)
    if features is None or features.width != width:
        given = "" if features is None else f", and {kind} gives {features.width:,}"
        raise InputError(
            f"This policy was trained on {width:,} features{given}. Pass the --features that its scenes were "
            "made with."
        )
    return features


def _pixels(picture: Any) -> np.ndarray:
    if isinstance(picture, str | os.PathLike):
        picture = open_picture(os.fspath(picture))
    elif isinstance(picture, Image.Image):
        picture = as_shown(picture)
    elif isinstance(picture, tuple):
        raise InputError("A picture cannot be a tuple. From OpenCV's read(), pass frame[..., ::-1] alone.")
    pixels = np.asarray(picture)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InputError(
            f"A picture is uint8 of shape (height, width, 3), not {pixels.dtype} of shape {pixels.shape}."
        )
    return pixels
