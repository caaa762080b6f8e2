"""Modules that were released at the top of the package import under those names too."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOMES = {
    "toolkit.cache": "toolkit.config.cache",
    "toolkit.forkserver": "toolkit.parallel.forkserver",
    "toolkit.gpu": "toolkit.graphs.gpu",
    "toolkit.preload": "toolkit.parallel.preload",
    "toolkit.seeds": "toolkit.parallel.seeds",
    "toolkit.tables": "toolkit.experiments.tables",
    "toolkit.user_code": "toolkit.config.user_code",
}


class _Aliases:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_HOMES[module.__name__])


sys.meta_path.append(_Aliases())
