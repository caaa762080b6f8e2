"""A CSV or Parquet file of decisions, as the arrays that an .npz would have."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.envs.tasks.columns import SUFFIXES, Columns, folded, is_date
from toolkit.envs.tasks.time_order import time_step
from toolkit.errors import InputError, suggest, warn_once
from toolkit.files import user_path
from toolkit.logs.features import finite, has_next, spelled_out, usual_features, values_of
from toolkit.logs.naming import reading
from toolkit.logs.ordering import times_of
from toolkit.memory_limit import require_memory
from toolkit.spaces import MASK, Arrays

# For each role, the columns that take it unless --columns names others.
_USUAL = {
    "actions": r"actions?(_?\d+|_\w+)?",
    "rewards": "rewards?",
    "terminated": "terminated|terminals?|terminations?",
    "truncated": "truncated|timeouts?|truncations?",
    "dones": "dones?",
    "episode": "episodes?(_id)?",
    "step": "steps?|t|time_?step",
    MASK: r"action_mask_\w+",
    "observations": "",
}
_BYTES_FOR_EACH = 8  # of the file, while it is read


def is_table(data: str | Path | None) -> bool:
    return Path(data or "").suffix.lower() in SUFFIXES


def layout_of(data: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The `--columns` by which another table gives its observations and actions the same meaning."""
    with reading(data):
        file, chosen, roles = _opened(user_path(data), chosen)
        words = _words(file, roles["actions"], chosen)
    found = {role: list(map(folded, roles[role])) for role in ("observations", "actions")}
    return chosen | found | ({"words": words} if words else {})


def _opened(path: Path, chosen: Mapping[str, Any]) -> tuple[Columns, dict[str, Any], dict[str, list[str]]]:
    if not path.is_file():
        raise InputError("there is no such file.")
    require_memory(_BYTES_FOR_EACH * path.stat().st_size, "reading it", "Use a part of it")
    file, chosen = Columns(path), {_role(name): own for name, own in chosen.items()}
    named = {
        role: own for role, own in chosen.items() if role != "words" and (role, own) != ("episode", "row")
    }
    return file, chosen, _roles(file, named)


def from_table(path: Path, chosen: Mapping[str, Any]) -> Arrays:
    file, chosen, roles = _opened(path, chosen)
    if is_each_row := chosen.get("episode") == "row":
        roles.pop("episode", None)
    numbers = [role for role in roles if role not in ("observations", "actions", "episode", "step")]
    arrays = {role: finite(file, roles[role]) for role in numbers}
    arrays["observations"] = values_of(file, roles["observations"])
    arrays["actions"] = _actions(file, roles["actions"], _words(file, roles["actions"], chosen))
    if has_next(file, roles["observations"]):
        arrays["next_observations"] = values_of(file, roles["observations"], "next_")
    episodes = np.arange(len(file.lines)) if is_each_row else np.zeros(len(file.lines), int)
    if "episode" in roles:
        keys = [" ".join(cells) for cells in zip(*map(file.text, roles["episode"]), strict=True)]
        for row in (row for row, key in enumerate(keys) if not key.strip()):
            raise InputError(
                f"line {file.lines[row]} names no episode in {roles['episode'][0]!r}. Fill it in."
            )
        episodes = np.unique(keys, return_inverse=True)[1]
        times = times_of(file, episodes, roles.get("step", []))
    else:
        counts_steps = "step" in roles and not is_date(file.text(roles["step"][0])[0])
        times = np.arange(len(episodes)) * (is_each_row or counts_steps or time_step(file, path) or 1)
    # Episodes keep the order of their first rows, though their rows may be mixed.
    order = np.lexsort((times, np.unique(episodes, return_index=True)[1][episodes]))
    arrays = {name: own[order] for name, own in arrays.items()}
    if is_each_row or "episode" in roles:
        is_last = np.append(np.diff(episodes[order]) != 0, True)
        # A last row is a true end, unless a column says which are.
        arrays["last" if {"terminated", "dones"} & arrays.keys() else "dones"] = is_last
    return arrays


def _role(name: str) -> str:
    own = folded(name)
    if not (found := [role for role in (*_USUAL, "words") if own in (role, role.removesuffix("s"))]):
        raise InputError(
            f"--columns has no role {name!r}.{suggest(own, _USUAL)} It has: {', '.join(_USUAL)}."
        )
    return found[0]


def _roles(file: Columns, chosen: Mapping[str, Any]) -> dict[str, list[str]]:
    roles = {}
    for role, own in chosen.items():
        names = _listed(own)
        roles[role] = spelled_out(file, names) if role == "observations" else list(map(file.find, names))
    for role in (MASK, *_USUAL):  # a mask's columns are named like actions
        free = [name for name in file.names if not any(name in own for own in roles.values())]
        if role not in roles and (found := [x for x in free if x and re.fullmatch(_USUAL[role], folded(x))]):
            roles[role] = found
    if "actions" not in roles:
        raise InputError(
            f"it has no column action. Name one with --columns action=NAME: {', '.join(file.names)}."
        )
    is_plain = [folded(name) in ("action", "actions") for name in roles["actions"]]
    if "actions" not in chosen and any(is_plain) and not all(is_plain):
        raise InputError(
            f"{' and '.join(roles['actions'])} may all be actions. Say which with --columns action=NAME, and "
            "with observations=NAME,NAME what was known before the decision."
        )
    if "observations" not in roles:
        free = [x for x in file.names if x and not any(x in own for own in roles.values())]
        roles["observations"] = usual_features(file, [x for x in free if not folded(x).startswith("next_")])
    return roles


def _listed(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, list | tuple) else str(value).split(",")


def _words(file: Columns, names: list[str], chosen: Mapping[str, Any]) -> list[str]:
    if "words" in chosen:
        return [folded(word) for word in _listed(chosen["words"])]
    if len(names) > 1 or names[0] in file.numeric:
        return []
    words = sorted(set(map(folded, set(file.text(names[0])))) - {""})
    warn_once(f"the actions are numbered: {', '.join(f'{i} is {word}' for i, word in enumerate(words[:20]))}")
    return words


def _actions(file: Columns, names: list[str], words: list[str]) -> np.ndarray:
    """Words and whole numbers are choices."""
    if words:
        numbers, cells = {word: number for number, word in enumerate(words)}, file.text(names[0])
        found = {cell: numbers.get(folded(cell), -1) for cell in set(cells)}
        indices = np.array([found[cell] for cell in cells])
        if indices[row := indices.argmin()] < 0:
            raise InputError(
                f"line {file.lines[row]} has the action {cells[row]!r}, and not {' or '.join(words[:20])}."
            )
        return indices
    values = finite(file, names)
    return values.astype(np.int64) if (values == values.round()).all() else values
