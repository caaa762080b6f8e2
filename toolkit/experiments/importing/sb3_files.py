"""The contents of Stable-Baselines3's files, as tensors and plain values."""

import io
import json
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.errors import InputError
from toolkit.experiments.importing import inert

_MOST_BYTES, _BYTES_A_VALUE = 2 << 30, 1_000
_NOT_PLAIN = "The file's {} is something other than tensors and plain values, so it is refused."
_FAULTS = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OSError, EOFError, MemoryError)


class Archive(NamedTuple):
    data: dict[str, Any]
    weights: dict[str, Tensor]
    variables: dict[str, Tensor]


class Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray  # with the epsilon added
    rows: float


class Statistics(NamedTuple):
    observations: Moments | None
    returns: Moments | None


def is_archive(path: Path) -> bool:
    """A torch file is a zip too, but has all its entries in one folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "data" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def read_archive(path: Path) -> Archive:
    with _reading(path, "a whole Stable-Baselines3 model"), _open(path) as archive:
        if "policy.pth" not in (names := archive.namelist()):
            raise InputError(
                f"{path} has no policy.pth. Models from the TensorFlow Stable Baselines do not import."
            )
        own = next((name for name in ("pytorch_variables.pth", "tensors.pth") if name in names), None)
        others = _tensors(archive.read(own)) if own else {}
        return Archive(dict(json.loads(archive.read("data"))), _tensors(archive.read("policy.pth")), others)


def read_statistics(path: Path) -> Statistics:
    with _reading(path, "what VecNormalize.save writes"):
        _require_size(path.stat().st_size)
        state = inert.read(io.BytesIO(path.read_bytes())).state
        if state["norm_obs"] and isinstance(state["obs_rms"], dict):
            raise InputError(f"{path} normalises a Dict observation, which cannot be carried over.")
        if state["norm_obs"] and (clip := float(_array(state["clip_obs"]))) != 10:
            raise InputError(f"{path} has clip_obs={clip:g}, which cannot be carried over. Only 10 can.")

        def moments(record: inert.Record) -> Moments:
            mean, variance, count = (_array(record.state[name]) for name in ("mean", "var", "count"))
            return Moments(mean, variance + _array(state["epsilon"]), float(count))

        sides = (("norm_obs", "obs_rms"), ("norm_reward", "ret_rms"))
        return Statistics(*(moments(state[name]) if state[is_on] else None for is_on, name in sides))


@contextmanager
def _reading(path: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        *_FAULTS,
        pickle.PickleError,
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        OverflowError,
    ) as error:
        raise InputError(f"{path} is not {expected} ({type(error).__name__}: {str(error)[:100]}).") from None


def _require_size(size: int) -> None:
    if size > _MOST_BYTES:
        raise InputError(
            f"The file holds {size / 2**30:,.1f} GiB, and 2 GiB is the most that can be imported."
        )


def _open(file: Any) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    _require_size(sum(entry.file_size for entry in archive.infolist()))
    return archive


def read_old_torch_file(path: Path) -> Any:
    """One from before torch 1.6, which newer versions do not open without running its code."""
    with _reading(path, "a torch file of tensors and plain values"):
        _require_size(path.stat().st_size)
        return _saved(path.read_bytes())


def _tensors(content: bytes) -> dict[str, Tensor]:
    found = {str(name): own for name, own in (_saved(content) or {}).items() if isinstance(own, Tensor)}
    _require_size(sum(4 * own.numel() for own in found.values()))  # strides of 0 make a small file large
    for name, own in found.items():
        if own.dtype != torch.float32:
            raise InputError(f"The model's {name} is not float32, so it cannot be carried over.")
    return {name: own.detach() for name, own in found.items()}


def _saved(content: bytes) -> Any:
    """What `torch.save` wrote. From torch 2.16, its format from before 1.6 cannot be loaded safely."""
    stream, total = io.BytesIO(content), 0
    if content.startswith(b"PK"):
        _open(io.BytesIO(content))  # this refuses one that would unpack to too much
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(_NOT_PLAIN.format("content")) from None
    *_, saved, keys = (inert.read(stream) for _ in range(5))
    raw = {key: stream.read(4 * struct.unpack("<q", stream.read(8))[0]) for key in keys}

    def rebuilt(value: Any, name: Any) -> Any:
        nonlocal total
        _require_size(total := total + _BYTES_A_VALUE)  # a pickle can name one part many times
        if isinstance(value, dict) or (isinstance(value, inert.Record) and value.name == "OrderedDict"):
            items = value if isinstance(value, dict) else value.items
            return {key: rebuilt(item, key) for key, item in items.items()}
        if not isinstance(value, inert.Record):
            return [rebuilt(item, name) for item in value] if isinstance(value, list) else value
        record = value.arguments[0] if value.name == "_rebuild_parameter" else value
        if not record.name.startswith("_rebuild_tensor"):
            raise InputError(_NOT_PLAIN.format(name))
        storage, offset, shape, strides = record.arguments[:4]
        _, kind, key, *_ = storage.arguments
        if kind.name != "FloatStorage":
            raise InputError(f"The model's {name} is not float32, so it cannot be carried over.")
        _require_size(total := total + 4 * math.prod(map(int, shape)))
        return torch.tensor(np.frombuffer(raw[key], "<f4")).as_strided(shape, strides, offset).clone()

    return rebuilt(saved, "content")


def _array(value: Any) -> np.ndarray:
    """A number, or a record of one of NumPy's arrays or scalars."""
    if isinstance(value, int | float):
        return np.array(value, float)
    if value.name == "scalar":
        (dtype, data), shape, is_fortran = value.arguments, (), False
    elif value.name == "_frombuffer":
        (data, dtype, shape), is_fortran = value.arguments[:3], value.arguments[3] == "F"
    else:
        _, shape, dtype, is_fortran, data = value.state
    if not re.fullmatch(r"[<>|=][fiu]\d", code := dtype.state[1] + dtype.arguments[0]):
        raise ValueError("an array is not of numbers")
    return np.frombuffer(data, code).reshape(shape, order="F" if is_fortran else "C").astype(float)
