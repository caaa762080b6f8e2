"""Running a Python function of tensors as a graph, with eager's answer. `compiled` is the one way in."""

from toolkit.graphs.compiled import Compiled, compiled, undisturbed
from toolkit.graphs.mode import Mode, has_bfloat16
from toolkit.graphs.naming import name_tensors
from toolkit.graphs.pace import allow_threads
from toolkit.graphs.reach import Opaque
from toolkit.graphs.refusal import NotTraced
from toolkit.graphs.unchecked import unchecked_distributions, unchecked_entropy
from toolkit.graphs.waiting import around_compiling

__all__ = [
    "Compiled",
    "Mode",
    "NotTraced",
    "Opaque",
    "allow_threads",
    "around_compiling",
    "compiled",
    "has_bfloat16",
    "name_tensors",
    "unchecked_distributions",
    "unchecked_entropy",
    "undisturbed",
]
