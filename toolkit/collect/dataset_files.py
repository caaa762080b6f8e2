"""Reading logged observations and actions from an .npz file or a Minari dataset, and checking them."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from toolkit.errors import InputError, require_extra
from toolkit.files import user_path
from toolkit.memory_limit import require_memory
from toolkit.spaces import MASK, Arrays, Path, Spaces, choice_counts

_ALSO_CALLED = dict.fromkeys(("observation", "obs", "states"), "observations")
_ALSO_CALLED |= {"action": "actions", "acts": "actions", "action_masks": MASK}
_END_FLAGS = ("terminated", "truncated", "terminations", "truncations", "terminals", "timeouts", "dones")
_COPIES_WHILE_READ = 3
_MOST_FAR_OUT = 0.25  # of an action's values, by more than the span of its bounds


def array_name(whole: str, path: Path) -> str:
    return "/".join(map(str, (whole, *path)))


def read_rows(data: str, spaces: Spaces, with_starts: bool) -> TensorDict:
    is_file = user_path(data).is_file() or data.lower().endswith(".npz")
    try:
        arrays = _from_npz(data) if is_file else _from_minari(data, spaces)
        rows = _checked(arrays, spaces)
        if with_starts:
            rows["is_init"] = torch.from_numpy(_episode_starts(arrays, len(rows)))
    except InputError as error:
        raise InputError(f"--data {data}: {error}") from None
    return rows


def _episode_starts(arrays: Arrays, count: int) -> np.ndarray:
    ends = [_column(arrays, name, ()) != 0 for name in _END_FLAGS if name in arrays]
    if not ends or any(len(flags) != count for flags in ends):
        raise InputError(
            "--core needs to know where episodes end. Add terminated and truncated, one for each row."
        )
    return np.concatenate([[True], np.logical_or.reduce(ends)[:-1]])[:, None]


def _require_room(needed: int) -> None:
    require_memory(_COPIES_WHILE_READ * needed, "reading it", "Use a part of it")


def _from_npz(file: str) -> Arrays:
    try:
        with zipfile.ZipFile(user_path(file)) as archive:
            _require_room(sum(entry.file_size for entry in archive.infolist()))
        with np.load(user_path(file), allow_pickle=False) as arrays:
            names = _usual_names(arrays.files)
            wanted = ("observations", "actions", MASK, *_END_FLAGS)
            return {
                usual: arrays[name] if usual.partition("/")[0] in wanted else np.zeros(0)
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


def _from_minari(name: str, spaces: Spaces) -> Arrays:
    dataset = _open_minari(name)
    theirs, ours = dataset.action_space, cast(Any, spaces.action_space)
    are_boxes = isinstance(theirs, Box) and isinstance(ours, Box) and theirs.shape == ours.shape
    if are_boxes and not np.allclose([theirs.low, theirs.high], [ours.low, ours.high]):
        raise InputError(f"its actions are {theirs}, and the env's are {ours}. Check --env and --wrappers.")
    parts: dict[str, list[np.ndarray]] = {}
    for episode in dataset.iterate_episodes():
        found = [*_flat("observations", episode.observations), *_flat("actions", episode.actions)]
        found.append(("truncated", np.arange(len(episode.rewards)) == len(episode.rewards) - 1))
        if spaces.masked and MASK in (episode.infos or ()):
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


def _column(arrays: Arrays, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if (array := arrays.get(name.lower())) is None:
        raise InputError(f"it has no array {name}. It has: {', '.join(arrays) or 'none'}.")
    sizes = [[size for size in own if size != 1] for own in (array.shape[1:], shape)]
    if array.dtype.kind not in "biuf" or not array.ndim or sizes[0] != sizes[1]:
        raise InputError(
            f"{name} is {array.dtype} of shape {array.shape}, and the env needs numbers of shape "
            f"({', '.join(map(str, ('rows', *shape)))}). Check --env."
        )
    array = array.reshape(len(array), *shape)
    _require_all(np.isfinite(array), name, "is NaN or infinite")
    return array


def _require_all(is_fine: np.ndarray, name: str, fault: str) -> None:
    if not is_fine.all():
        raise InputError(f"row {np.argwhere(~is_fine)[0, 0]} of {name} {fault}.")


def _checked(arrays: Arrays, spaces: Spaces) -> TensorDict:
    columns, choices, values = {}, [], []
    for leaf in spaces.leaves:
        column = _column(arrays, name := array_name("observations", leaf.path), leaf.shape)
        columns[leaf.key] = column.astype(leaf.dtype, copy=False)
        low, high = spaces.discrete_ranges.get(leaf.key, (0, 255))
        if leaf.kind != "vector":
            is_within = (column == columns[leaf.key]) & (column >= low) & (column <= high)
            _require_all(is_within, name, f"is outside its space, {leaf.space}")
    for path, space in spaces.action_parts:
        column = _column(arrays, name := array_name("actions", path), space.shape)
        if isinstance(space, Box):  # a log may hold what a policy asked for, before the env clipped it
            with np.errstate(over="ignore"):
                span = space.high.astype(float) - space.low
                is_far = (column < space.low - span) | (column > space.high + span)
            if column.size and is_far.mean(0).max() > _MOST_FAR_OUT:
                raise InputError(
                    f"{is_far.mean(0).max():.0%} of {name} lie far outside {space}, so they are in other "
                    "units than the env's. Convert them, or clip them if that is what the env did."
                )
            values.append(column.clip(space.low, space.high).reshape(len(column), math.prod(space.shape)))
        else:
            indices = (column - getattr(space, "start", 0)).reshape(len(column), math.prod(space.shape))
            is_legal = (indices == indices.round()) & (indices >= 0) & (indices < choice_counts(space))
            _require_all(is_legal, name, f"is not an action of {space}")
            choices.append(indices)
    counts = sorted({len(column) for column in [*columns.values(), *choices, *values]})
    if len(counts) > 1 or not counts[0]:
        raise InputError(
            f"its arrays have {' and '.join(map(str, counts))} rows. Give each one row for each step, "
            "with no final observations."
        )
    columns["action"] = np.concatenate([*choices, *values], 1).astype(spaces.action_dtype)
    if spaces.masked:
        masks = np.ones((counts[0], sum(spaces.choices)))
        for name in {MASK, f"observations/{MASK}"} & arrays.keys():
            if len(masks := _column(arrays, name, masks.shape[1:])) != counts[0]:
                raise InputError(f"{name} has {len(masks)} rows, and the actions have {counts[0]}.")
        columns[MASK] = masks.astype(bool)
        places = columns["action"][:, : len(spaces.choices)].astype(int) + np.cumsum(
            [0, *spaces.choices[:-1]]
        )
        _require_all(np.take_along_axis(columns[MASK], places, 1), "actions", "is one that its mask forbids")
    return TensorDict({key: torch.from_numpy(column) for key, column in columns.items()}, counts)
