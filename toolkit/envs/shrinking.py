"""`--frame-size`. Gymnasium's `ResizeObservation` needs OpenCV, and one image with channels last."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Tuple
from torch.nn import functional

from toolkit.spaces.layout import has_channels_last, is_image


class ShrinkImages(gymnasium.ObservationWrapper):
    """Cuts each side of every image down to `size`, by averaging. A shorter side stays as it is.

    Values are first spread from their bounds over 0 to 255, or rounding would erase a dot on a 0/1 grid.
    """

    def __init__(self, env: gymnasium.Env, size: int) -> None:
        super().__init__(env)
        self._size = size
        self.observation_space = self._shrunk_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return self._shrunk_value(observation, self.env.observation_space)

    def _shrunk_space(self, space: Any) -> Any:
        if isinstance(space, Dict):
            return Dict([(key, self._shrunk_space(part)) for key, part in space.items()])
        if isinstance(space, Tuple):
            return Tuple(self._shrunk_space(part) for part in space)
        if is_image(space):
            return Box(0, 255, self._shrunk(space.low).shape, np.uint8)
        return space

    def _shrunk_value(self, value: Any, space: Any) -> Any:
        if isinstance(space, Dict):
            known = {key: part for key, part in space.items() if key in value}
            return {**value, **{key: self._shrunk_value(value[key], part) for key, part in known.items()}}
        if isinstance(space, Tuple):
            return tuple(self._shrunk_value(*pair) for pair in zip(value, space, strict=True))
        # Anything else than the space promises is left for the check of observations to name.
        if is_image(space) and np.shape(value) == space.shape and np.asarray(value).dtype.kind in "iu":
            return self._shrunk(_over_full_range(np.asarray(value, np.uint8), space))
        return value

    def _shrunk(self, image: np.ndarray) -> np.ndarray:
        channels_last = has_channels_last(image.shape)
        planes = torch.from_numpy(image.copy())
        if channels_last:
            planes = planes.movedim(-1, -3)
        *channels, height, width = planes.shape
        sides = (min(height, self._size), min(width, self._size))
        small = functional.interpolate(
            planes.reshape(1, -1, height, width), sides, mode="bilinear", antialias=True
        )
        small = small.reshape(*channels, *sides)
        return (small.movedim(-3, -1) if channels_last else small).numpy()


def _over_full_range(image: np.ndarray, space: Box) -> np.ndarray:
    if not space.low.any() and space.high.min() == 255:
        return image
    share = (image.astype(np.float32) - space.low) / np.maximum(space.high - space.low, 1)
    return np.rint(255 * share.clip(0, 1)).astype(np.uint8)
