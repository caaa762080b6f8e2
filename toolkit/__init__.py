"""Parallel actor-critic reinforcement learning, composed from TorchRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit.errors import InputError

if TYPE_CHECKING:
    from toolkit.diagnosis import diagnose
    from toolkit.experiments.checking import check_env
    from toolkit.experiments.comparing import compare
    from toolkit.experiments.exporting import export
    from toolkit.experiments.importing import import_checkpoint
    from toolkit.experiments.matches import match
    from toolkit.experiments.sweeping import sweep
    from toolkit.experiments.video import record_video
    from toolkit.run import evaluate, load_policy

__all__ = [
    "InputError",
    "check_env",
    "compare",
    "diagnose",
    "evaluate",
    "export",
    "import_checkpoint",
    "load_policy",
    "match",
    "record_video",
    "sweep",
]

# Imported on first use, so that `toolkit --help` does not wait for torch.
_LAZY = {
    "check_env": "toolkit.experiments.checking",
    "compare": "toolkit.experiments.comparing",
    "diagnose": "toolkit.diagnosis",
    "evaluate": "toolkit.run",
    "export": "toolkit.experiments.exporting",
    "import_checkpoint": "toolkit.experiments.importing",
    "load_policy": "toolkit.run",
    "match": "toolkit.experiments.matches",
    "record_video": "toolkit.experiments.video",
    "sweep": "toolkit.experiments.sweeping",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
