"""A run with a user's own policy is opened with code that acts as the run's did, or not at all."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.config.user_code import import_callable
from toolkit.config.versions import version_of
from toolkit.errors import InputError, notice
from toolkit.files import user_path
from toolkit.models.probe import Probe, acts_alike
from toolkit.run.origin import piece_of
from toolkit.store.checkpoint import Checkpoint


def stored_maker(checkpoint: Checkpoint, run: str | Path) -> str | None:
    """The `make_policy` in the run's copy of its file, if the file itself has changed or gone."""
    file, _, name = str(checkpoint["model"].get("network")).rpartition(":")
    if not ((copy := _copy(checkpoint, run, "policy")) and file.endswith(".py")):
        return None
    if (
        os.path.isfile(file)
        and len({version_of(Path(own).read_bytes(), [name]) for own in (file, copy)}) == 1
    ):
        return None
    notice(f"warning: {name} in {file} is no longer as it was for this run, so the run's copy is used.")
    return f"{copy}:{name}"


def require_same_acts(checkpoint: Checkpoint, now: Probe, run: str | Path, resumes: bool = False) -> None:
    if acts_alike(checkpoint["probe"], now):
        return
    name = str(checkpoint["model"].get("network")).rpartition(":")[2]
    way_out = "Go back to the code that the run was trained with."
    if resumes and (copy := _copy(checkpoint, run, "recipe")) and "policy" in _code(checkpoint):
        way_out = f"Undo the edit, or resume with the run's copy: --recipe {copy}."
    elif (copy := _copy(checkpoint, run, "policy")) and name.isidentifier():
        way_out = f"Undo the edit, or use the run's copy: --network {copy}:{name}."
    raise InputError(
        "With the same weights, this policy acts otherwise than the run's did. Its code or an import has "
        f"changed, or it draws numbers that are not in its state_dict. {way_out}"
    )


def warn_of_edits(checkpoint: Checkpoint, given: Mapping[str, Any]) -> None:
    """Of the `network` or `encoder` that is `given`, or else named by the run."""
    model = checkpoint["model"]
    maker = {"network": model["network"]} if model["kind"] == "tensordict" else {}
    named = model["architecture"] | maker | dict(given)  # what the agent was just built from, and no more
    for role, recorded in _code(checkpoint).items():
        key = "network" if role == "policy" else role
        if key not in ("network", "encoder") or not (own := named.get(key)):
            continue
        piece = piece_of(import_callable(own, f"--{key}") if ":" in str(own) and not callable(own) else own)
        if piece and piece.version != recorded["version"]:
            tried = "It acts the same on trial inputs." if checkpoint["probe"] else "It may act otherwise."
            notice(f"warning: this {role}'s code is not what the run had in {recorded['file']}. {tried}")


def _code(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint["starts"][-1]["code"] if checkpoint["starts"] else {}


def _copy(checkpoint: Checkpoint, run: str | Path, role: str) -> Path | None:
    path, place = user_path(run), _code(checkpoint).get(role, {}).get("copy")
    folders = [path, path.parent, path.parent.parent] if place else []
    return next((folder / place for folder in folders if (folder / place).is_file()), None)
