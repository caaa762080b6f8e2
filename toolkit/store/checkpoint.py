"""The checkpoint file: written whole or not at all, and checked before it is believed."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from toolkit.errors import CannotWrite, InputError
from toolkit.files import replacing
from toolkit.store.migrations import migrate
from toolkit.store.storable import storable

FORMAT_VERSION = 2
_MAX_METADATA_BYTES = 256 << 20
_TOO_LARGE = "it has more than the 256 MiB that a checkpoint may have besides its tensors."
_REQUIRED = {"recipe", "config", "model", "model_state_dict", "optimizer_state_dict", "frames", "epochs"}

# Names in `tracked` that no keyword can take.
ENV_TRANSFORMS = "env.transforms"
EVOLVED = "evolved"  # in a population's fork: the old and the new value of each setting that it changed
Checkpoint = dict[str, Any]


class Damaged(InputError):
    """A checkpoint file is cut short or corrupt."""


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    # `torchrl.checkpoint` neither syncs nor checks its files, and may unpickle them.
    with replacing(path) as file:
        torch.save(storable(checkpoint | {"format_version": FORMAT_VERSION}, "The run", copy=False), file)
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
    try:
        return migrate(checkpoint)
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a whole checkpoint of format {version}: {error!r}.") from None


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
