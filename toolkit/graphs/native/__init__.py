"""Running a traced graph on the CPU, as a table of calls to a few C++ kernels.

Inductor takes half a minute for each new graph or shape, which is longer than many runs. These kernels take
any shape, so they are compiled once for a machine, and a new graph costs only its table.
"""

from toolkit.graphs.native.library import NoKernels
from toolkit.graphs.native.lowering import has_wide_matrices
from toolkit.graphs.native.program import Program

__all__ = ["NoKernels", "Program", "has_wide_matrices"]
