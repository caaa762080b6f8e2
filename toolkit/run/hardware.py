"""The machine that a run is on."""

import platform
import re
from importlib import metadata
from typing import Any

import torch

from toolkit.errors import InputError
from toolkit.parallel.processes import usable_cpus


def pick_device(name: str) -> torch.device:
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not cards):
        return torch.device("cpu")
    if not re.fullmatch(r"auto|cuda(:\d+)?", name):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    index = int(name.partition(":")[2] or 0)
    if index >= cards:
        found = f"only {cards}" if cards else "none"
        raise InputError(f"--device {name} needs a GPU, and torch sees {found}. Use --device cpu or auto.")
    return torch.device("cuda", index)


def describe_machine(device: torch.device) -> dict[str, Any]:
    packages = ("actor-critic-toolkit", "torch", "torchrl", "tensordict", "gymnasium", "numpy")
    versions = {"python": platform.python_version()} | {name: _version(name) for name in packages}
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    hardware = {"system": platform.platform(), "cpus": usable_cpus(), "device": str(device), "gpu": card}
    return {"versions": versions, "hardware": hardware}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
