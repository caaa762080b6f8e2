"""An .npz file, a table or a Minari dataset, as arrays under their usual names."""

import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Box

from toolkit.errors import InputError, require_extra
from toolkit.files import user_path
from toolkit.logs.tables import from_table, is_table
from toolkit.memory_limit import require_memory
from toolkit.spaces import MASK, Arrays, Path, Spaces

_OTHER_NAMES = {
    "observations": "observation obs states",
    "next_observations": "next_observation next_obs next_states",
    "actions": "action acts",
    "rewards": "reward rews",
    "terminated": "terminations terminals",
    "truncated": "truncations timeouts",
    "dones": "done",
    MASK: "action_masks",
}
_ALSO_CALLED = {other: usual for usual, others in _OTHER_NAMES.items() for other in others.split()}
_COPIES_WHILE_READ = 3


def array_name(whole: str, path: Path) -> str:
    return "/".join(map(str, (whole, *path)))


def read_arrays(data: str, columns: Mapping[str, Any], spaces: Spaces | None = None) -> Arrays:
    if is_table(path := user_path(data)):
        return from_table(path, columns)
    if columns:
        raise InputError("--columns is for a CSV or Parquet file. Leave it out.")
    return _from_npz(data) if path.is_file() or path.suffix.lower() == ".npz" else _from_minari(data, spaces)


def _require_room(needed: int) -> None:
    require_memory(_COPIES_WHILE_READ * needed, "reading it", "Use a part of it")


def _from_npz(file: str) -> Arrays:
    try:
        with zipfile.ZipFile(user_path(file)) as archive:
            _require_room(sum(entry.file_size for entry in archive.infolist()))
        with np.load(user_path(file), allow_pickle=False) as arrays:
            names = _usual_names(arrays.files)
            return {
                usual: arrays[name] if usual.partition("/")[0] in _OTHER_NAMES else np.zeros(0)
                for usual, name in names.items()
            }
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError("there is no such file.") from None
    except (OSError, ValueError, zipfile.BadZipFile, MemoryError) as error:
        cause = "it holds Python objects" if "allow_pickle" in str(error) else "it is not a whole .npz file"
        raise InputError(
            f"{cause}. Save arrays of numbers: np.savez(file, observations=..., actions=...)."
        ) from None


def _usual_names(names: list[str]) -> dict[str, str]:
    """Each under the name that it is read by. Another name stands in only where the usual one is absent."""
    parts = {name: name.strip().lower().partition("/") for name in names}
    present, found = {whole for whole, *_ in parts.values()}, dict[str, str]()
    for name, (whole, *rest) in parts.items():
        usual = _ALSO_CALLED.get(whole, whole)
        if (first := found.setdefault("".join([whole if usual in present else usual, *rest]), name)) != name:
            raise InputError(f"both {first} and {name} could be the {usual}. Keep one, or name it {usual}.")
    return found


def _open_minari(name: str) -> Any:
    require_extra("there is no such file, and a Minari dataset", "minari", "minari")
    import minari

    try:
        if (folder := user_path(name)).is_dir():
            return minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
        return minari.load_dataset(name, download=False)
    except FileNotFoundError:
        raise InputError(
            "there is no such file, and Minari has no such dataset here. `minari download ID` fetches one."
        ) from None
    except ValueError as error:
        raise InputError(f"there is no such file, and Minari cannot open it: {error}") from None


def _from_minari(name: str, spaces: Spaces | None) -> Arrays:
    dataset = _open_minari(name)
    theirs, ours = dataset.action_space, cast(Any, spaces and spaces.action_space)
    are_boxes = isinstance(theirs, Box) and isinstance(ours, Box) and theirs.shape == ours.shape
    if are_boxes and not np.allclose([theirs.low, theirs.high], [ours.low, ours.high]):
        raise InputError(f"its actions are {theirs}, and the env's are {ours}. Check --env and --wrappers.")
    parts: dict[str, list[np.ndarray]] = {}
    for episode in dataset.iterate_episodes():
        found = [*_flat("observations", episode.observations), *_flat("actions", episode.actions)]
        found += [(f"next_{key}", own[1:]) for key, own in _flat("observations", episode.observations)]
        found += [("rewards", np.asarray(episode.rewards)), ("terminated", np.asarray(episode.terminations))]
        found.append(("truncated", np.arange(len(episode.rewards)) == len(episode.rewards) - 1))
        if (not spaces or spaces.masked) and MASK in (episode.infos or ()):
            found += _flat(MASK, episode.infos[MASK])
        if not parts:
            _require_room(dataset.total_steps * sum(array[:1].nbytes for _, array in found))
        for key, array in found:
            steps = array[: len(episode.rewards)]  # without the final observation
            parts.setdefault(key.lower(), []).append(steps)
    return {key: np.concatenate(own) for key, own in parts.items()}


def _flat(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flat(f"{name}/{key}", part)
    else:
        yield name, np.asarray(value)
