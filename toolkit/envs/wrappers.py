"""Wrappers named in a config."""

import copy
import functools
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Dict
from torch.utils._pytree import tree_map

from toolkit.config.groups import ATARI_FRAME_SIZE
from toolkit.config.literals import parse_literal, split_values
from toolkit.config.user_code import import_callable
from toolkit.envs.adapters.atari import preprocessed
from toolkit.envs.shrinking import ShrinkImages
from toolkit.errors import InputError, missing_extra, suggest
from toolkit.spaces import MASK

Wrapper = Callable[[gymnasium.Env], gymnasium.Env]


def resolve_wrappers(
    named: Sequence[str | Wrapper], frame_stack: int, atari: bool, frame_size: int | None
) -> list[Wrapper]:
    """From the innermost: Atari preprocessing, the named wrappers in order, shrinking, and stacking."""
    if atari and not importlib.util.find_spec("cv2"):
        raise missing_extra("--atari", "atari")
    wrappers: list[Wrapper] = (
        [functools.partial(preprocessed, frame_size or ATARI_FRAME_SIZE)] if atari else []
    )
    wrappers += [_parse(entry) if isinstance(entry, str) else entry for entry in named]
    if frame_size and not atari:
        wrappers.append(functools.partial(ShrinkImages, size=frame_size))
    if frame_stack > 1:
        wrappers.append(functools.partial(_stacked, frame_stack))
    return wrappers


def _stacked(size: int, env: gymnasium.Env) -> gymnasium.Env:
    # Copied first: from an env that reuses its array, the stack would hold the last frame `size` times.
    copied: gymnasium.Env = gymnasium.wrappers.TransformObservation(env, copy.deepcopy, None)
    stacked: Any = gymnasium.wrappers.FrameStackObservation(copied, size)
    single = env.observation_space
    if not (isinstance(single, Dict) and MASK in single.spaces):
        return stacked
    space = Dict(list({**stacked.observation_space.spaces, MASK: single[MASK]}.items()))
    return gymnasium.wrappers.TransformObservation(stacked, _with_newest_mask, space)


def _with_newest_mask(stacks: Any) -> dict[str, Any]:
    return {**stacks, MASK: tree_map(lambda masks: masks[-1], stacks[MASK])}


def _parse(entry: str) -> Wrapper:
    """`Name` or `module:Name`, with any arguments after it as `(key=value, ...)`."""
    name, arguments = match.groups() if (match := re.fullmatch(r"(.+?)\((.*)\)", entry)) else (entry, "")
    pairs = [part.partition("=") for part in split_values(arguments)]
    if not all(key.strip().isidentifier() and equals for key, equals, _ in pairs):
        raise InputError(f"--wrappers: write {entry!r} as Name(key=value, ...).")
    kwargs = {key.strip(): parse_literal(text) for key, _, text in pairs}
    if ":" in name:
        return functools.partial(_apply, name, import_callable(name, "--wrappers"), kwargs)
    wrapper = getattr(gymnasium.wrappers, name, None) if name in gymnasium.wrappers.__all__ else None
    if not isinstance(wrapper, type):
        hint = suggest(name, gymnasium.wrappers.__all__)
        raise InputError(f"Gymnasium has no wrapper {name!r}.{hint} Write others as module:Name.")
    return functools.partial(_apply, name, wrapper, kwargs)


def _apply(
    name: str, wrapper: Callable[..., Any], kwargs: dict[str, Any], env: gymnasium.Env
) -> gymnasium.Env:
    try:
        return wrapper(env, **kwargs)
    except (TypeError, ValueError, AssertionError, gymnasium.error.Error) as error:
        raise InputError(f"The wrapper {name} does not fit this env ({error!r}). Check --wrappers.") from None
