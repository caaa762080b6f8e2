"""Finding where an env gives its action mask."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from toolkit.spaces import MASK, Spaces

MaskReader = Callable[[Any, Mapping[str, Any]], Any]


def mask_reader(env: gymnasium.Env, spaces: Spaces, first_info: Mapping[str, Any]) -> MaskReader | None:
    """A function from an observation and its `info` to the mask, or None if the env gives none."""
    if spaces.mask_in_observation:
        return lambda observation, info: observation[MASK]
    if MASK in first_info:
        return lambda observation, info: info[MASK]
    if env.has_wrapper_attr("action_masks"):
        method = env.get_wrapper_attr("action_masks")
        return lambda observation, info: method()
    return None
