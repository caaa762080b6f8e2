"""Setting an attribute of a user's env, through whatever is around it."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.vector import AsyncVectorEnv

# Where wrappers, adapters and vector envs keep what is inside them.
_INSIDE = ("env", "_env", "aec_env", "vector", "torchrl", "base_env", "envs", "_envs", "venv")


def set_attributes(env: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        for owner in owners(env, name):
            if isinstance(owner, AsyncVectorEnv):
                owner.set_attr(name, [value] * owner.num_envs)
            elif _has_processes(owner):
                owner.env_method("set_wrapper_attr", name, value)
            else:
                setattr(owner, name, copy.deepcopy(value))


def owners(env: Any, name: str) -> list[Any]:
    """The outermost objects that have it themselves. Wrappers may pass on reading, but not writing."""
    module = type(env).__module__
    is_adapter = module.startswith("toolkit.envs.") and ".tasks." not in module
    is_own = not is_adapter and inspect.getattr_static(env, name, owners) is not owners
    if is_own or isinstance(env, AsyncVectorEnv) or _has_processes(env):
        return [env]
    within = [owner for inner in _inside(env) for owner in owners(inner, name)]
    return within or [env] * (not is_adapter and hasattr(env, name))  # a torch module keeps its buffers apart


def names(env: Any) -> set[str]:
    return {name for name in dir(env) if name[0] != "_"}.union(*map(names, _inside(env)))


def _inside(env: Any) -> Iterator[Any]:
    own = getattr(env, "__dict__", {})
    for holder in _INSIDE:
        held = own.get(holder, own.get("_modules", {}).get(holder))
        yield from (x for x in (held if isinstance(held, list) else [held]) if hasattr(x, "step"))


def _has_processes(env: Any) -> bool:
    """As Stable-Baselines3's `SubprocVecEnv` has."""
    return {"remotes", "processes"} <= getattr(env, "__dict__", {}).keys()
