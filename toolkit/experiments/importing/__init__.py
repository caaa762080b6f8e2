"""Turning files that other programs wrote into runs."""

from pathlib import Path
from typing import Any

from toolkit.errors import InputError
from toolkit.experiments.importing.layouts import from_known_layout
from toolkit.experiments.importing.sb3 import from_sb3
from toolkit.experiments.importing.sb3_files import is_archive
from toolkit.files import user_path
from toolkit.parallel.isolation import process_kept
from toolkit.store.folder import RunFolder


def import_checkpoint(
    file: str | Path, out: str | Path, *, statistics: str | Path | None = None, **env_settings: Any
) -> Path:
    """Make a run in `out` from a file of one of the kinds that docs/importing.md lists.

    A Stable-Baselines3 model needs `env`, and takes the other env settings. `statistics` is the file of its
    `VecNormalize`, or "none" if it was trained without.
    """
    says_none = isinstance(statistics, str) and statistics.lower() == "none"
    statistics = None if says_none else statistics
    for path in (file, statistics):
        if path is not None and not user_path(path).is_file():
            raise InputError(f"There is no file {path}.")
    if is_archive(file := user_path(file)):
        with process_kept():
            checkpoint = from_sb3(
                file, user_path(statistics) if statistics else None, says_none, env_settings
            )
    else:
        checkpoint = from_known_layout(file)
        if statistics or env_settings:
            raise InputError(
                f"{file} is not Stable-Baselines3's, so leave out --statistics and the env's flags."
            )
    folder = RunFolder(out)
    folder.start_from(checkpoint)
    folder.write_summary({"status": "imported", "frames": 0, "wall_s": 0.0, "epochs": checkpoint["epochs"]})
    return folder.path
