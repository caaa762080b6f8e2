"""What an exported file says of the env that its policy expects."""

import json
import math
import re
from typing import Any

from toolkit.config.toml import from_stored
from toolkit.models.deployed import Deployed
from toolkit.store.checkpoint import Checkpoint


def facts_of(checkpoint: Checkpoint, policy: Deployed, opset: int | None) -> dict[str, str]:
    """The file is meant to be handed on, so it gets no folders, and no text from the env's arguments."""
    settings, spaces = from_stored(checkpoint["config"]), policy.agent.spaces.describe()
    arguments = settings.get("env_kwargs", {}).items()
    tables = {
        "env_kwargs": {name: own for name, own in arguments if isinstance(own, int | float)},
        "observation_space": spaces["observation"],
        "action_space": spaces["action"],
        "wrappers": _wrappers(settings),
    }
    tables |= {"columns": checkpoint["columns"]} if checkpoint["columns"] else {}
    facts = {"env": _without_folders(str(settings["env"])), "recipe": str(checkpoint["recipe"])}
    facts |= {name: json.dumps(_as_json(table)) for name, table in tables.items()}
    return facts | ({"opset": str(opset)} if opset else {})


def _wrappers(settings: dict[str, Any]) -> list[str]:
    """From the innermost, as the flags that made them."""
    size, stack = settings.get("frame_size"), settings.get("frame_stack", 1)
    wrappers = [f"--atari --frame-size {size}"] if settings.get("atari") else []
    wrappers += [_without_folders(str(own)) for own in settings.get("wrappers", ())]
    wrappers += [f"--frame-size {size}"] if size and not settings.get("atari") else []
    return wrappers + [f"--frame-stack {stack}"] * (stack > 1)


def _without_folders(name: str) -> str:
    return re.sub(r"^.*/(?=[^/]*\.py:)", "", name)


def _as_json(value: Any) -> Any:
    """JSON has no infinity, so that is the text `inf`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _as_json(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
