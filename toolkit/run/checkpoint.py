"""The checkpoint file: written whole or not at all, and checked before it is believed."""

import os
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from toolkit.errors import CannotWrite, InputError

FORMAT_VERSION = 1
_MAX_METADATA_BYTES = 256 << 20
_TOO_LARGE = "it has more than the 256 MiB that a checkpoint may have besides its tensors."
_REQUIRED = {"recipe", "config", "model", "model_state_dict", "optimizer_state_dict", "frames", "epochs"}
_PLAIN = (type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device)
# Names in `tracked` that no keyword can take.
ENV_TRANSFORMS = "env.transforms"
EVOLVED = "evolved"  # in a population's fork: the old and the new value of each setting that it changed
Checkpoint = dict[str, Any]


class Damaged(InputError):
    """A checkpoint file is cut short or corrupt."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failure to write becomes one line. torch hides the system's error behind one of its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or isinstance(error, CannotWrite):
            raise
        raise CannotWrite(f"Cannot write {os.path.realpath(path)}: {cause.strerror or cause}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming(path), open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    # `torchrl.checkpoint` neither syncs nor checks its files, and may unpickle them.
    with replacing(path) as file:
        torch.save(storable({"format_version": FORMAT_VERSION, **checkpoint}, "The run", copy=False), file)
        file.flush()
        with zipfile.ZipFile(file.name) as archive:
            if _metadata_bytes(archive) > _MAX_METADATA_BYTES:
                raise CannotWrite(f"Cannot write {path.name}: {_TOO_LARGE} Keep long lists in tensors.")


def _metadata_bytes(archive: zipfile.ZipFile) -> int:
    return sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".pkl"))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            metadata = _metadata_bytes(archive)
            # `torch.load` does not look at the checksums.
            intact = metadata > _MAX_METADATA_BYTES or archive.testzip() is None
    except PermissionError:
        raise InputError(f"Cannot read {path}: permission denied.") from None
    except Exception:
        intact = False
    if not intact:
        raise Damaged(f"{path} is damaged, or is not a checkpoint.")
    if metadata > _MAX_METADATA_BYTES:
        raise InputError(f"Cannot read {path}: {_TOO_LARGE}")
    checkpoint = load_tensors(path)
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is a torch file, but not a checkpoint of this toolkit.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, newer than this toolkit's {FORMAT_VERSION}. Upgrade it."
        )
    if missing := sorted(_REQUIRED - checkpoint.keys()):
        raise InputError(f"{path} is not a whole checkpoint: it lacks {', '.join(missing)}.")
    return checkpoint


def load_tensors(path: Path) -> Any:
    """A torch file's tensors and plain values, on the CPU. No code in it runs."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds something other than tensors and plain values, so it is refused."
        ) from None
    except Exception:
        raise Damaged(f"{path} is damaged, or is not a torch file.") from None


def storable(state: Any, name: str, copy: bool = True) -> Any:
    """`state` in the types that `read_checkpoint` accepts. With `copy`, later training cannot change it.

    NumPy's arrays become tensors, and its scalars Python's. `name` says where `state` is, for a refusal.
    """
    if type(state) in _PLAIN and not (type(state) is int and state.bit_length() > 2_000):
        return state
    if isinstance(state, np.generic):
        return storable(state.item(), name)
    if isinstance(state, np.ndarray) and state.dtype.kind in "biufc":
        return torch.from_numpy(state.copy())
    if isinstance(state, torch.Tensor):
        return state.detach().as_subclass(torch.Tensor).to("cpu", copy=copy)
    if type(state) is bytes and state:  # an empty one is pickled as a call, which loading refuses
        return state
    if isinstance(state, Mapping):
        items = {storable(k, name): storable(v, f"{name}.{k}", copy) for k, v in state.items()}
        if not hasattr(state, "_metadata"):
            return items
        kept = OrderedDict(items)  # TensorDicts and modules keep their shapes and versions there
        vars(kept)["_metadata"] = storable(state._metadata, name)
        return kept
    for plain, exact in ((str, str.__str__), (float, float.__float__)):  # such as an enum's members
        if isinstance(state, plain):
            return exact(state)  # type: ignore[arg-type]
    if isinstance(state, Enum) and isinstance(state, int):
        return int(state)
    for kind in (list, tuple, set):
        if isinstance(state, kind):
            return kind(storable(item, name, copy) for item in state)
    raise InputError(
        f"{name} holds a {type(state).__name__}, which a checkpoint cannot. Have its state_dict return "
        "tensors, arrays, numbers and text, in dicts, lists and tuples."
    )


def require_finite(state: Any, may_be_infinite: bool) -> None:
    for leaf in tree_leaves(state):
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        if is_float and (leaf.isnan().any() if may_be_infinite else not leaf.isfinite().all()):
            raise FloatingPointError(
                "The weights or the optimiser's state are NaN or infinite. Try a lower --lr."
            )


def as_numpy(state: Any) -> Any:
    """Undo `storable` for nested dicts and lists that held NumPy arrays."""
    if isinstance(state, list | tuple):
        return type(state)(map(as_numpy, state))
    if isinstance(state, Mapping):
        return {key: as_numpy(value) for key, value in state.items()}
    return state.numpy() if isinstance(state, torch.Tensor) else state
