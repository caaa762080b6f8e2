"""Finding the scenes and targets that --scenes and --targets name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from toolkit.envs.tasks.navigation.rooms import default_scenes
from toolkit.envs.tasks.navigation.scenes import HELD_OUT, Scene, load_scene
from toolkit.errors import InputError, suggest
from toolkit.files import user_path

_TARGETS = re.compile(r"([^:,;]+?)\s*:\s*(-?\d+(?:,\s*-?\d+)*)[,;]?")
_SCENES = "[!.]*.[hH]5"


def scene_files(scenes: str | os.PathLike | None) -> dict[str, Path]:
    folder = default_scenes() if scenes is None else user_path(scenes)
    if not (files := {file.stem: file for file in sorted(folder.glob(_SCENES))}):
        raise InputError(_why_no_scenes(folder))
    return files


def _why_no_scenes(folder: Path) -> str:
    if not folder.exists():
        where = "" if folder.is_absolute() else f" in {Path.cwd()}"
        return f"There is no folder {folder}{where}. Name the scenes' folder with --scenes."
    if folder.is_file():
        return f"{folder} is a file. Give --scenes its folder, and pick a scene with --targets."
    if inner := next(folder.glob(f"*/{_SCENES}"), None):
        return f"{folder} has scenes only in a folder inside it. For those, give --scenes {inner.parent}."
    has_views = any(folder.glob("poses.csv")) or any(folder.glob("*/poses.csv"))
    flag = " --views" if has_views else " --plans" if any(folder.glob("*.npy")) else ""
    return f"{folder} holds no .h5 scenes. Check --scenes, or make some with `toolkit scenes{flag}`."


def held_out_files(trained: dict[str, Path]) -> dict[str, Path]:
    """Those in the folder `held-out`, beside the `trained` ones."""
    inside = sorted(next(iter(trained.values())).parent.glob(f"*/{_SCENES}"))
    files = {file.stem: file for file in inside if re.sub("[ _]", "-", file.parent.name.lower()) == HELD_OUT}
    for name in sorted(files.keys() & trained.keys()):
        raise InputError(f"{files[name]} is held out, but {trained[name]} would be trained on. Keep one.")
    return files


def named_targets(files: dict[str, Path], targets: Sequence[str] | str) -> list[tuple[Scene, int]]:
    pairs = []
    for entry in targets.split() if isinstance(targets, str) else targets:
        if not (match := _TARGETS.fullmatch(entry)):
            raise InputError(
                f"--targets takes entries like room:26,37, with spaces only between them, not {entry!r}."
            )
        by_lower_case = {own.lower(): own for own in files}
        name = match[1] if match[1] in files else by_lower_case.get(match[1].lower().removesuffix(".h5"))
        if name is None:
            folder = next(iter(files.values())).parent
            raise InputError(
                f"There is no {folder / match[1]}.h5, which --targets names.{suggest(match[1], files)} Check "
                "--scenes. A run keeps its targets, unless --targets is given with none."
            )
        pairs += [(load_scene(files[name]), int(target)) for target in match[2].split(",")]
    return list(dict.fromkeys(pairs))
