"""Imported by the fork server alone, so that every worker starts with these modules loaded."""

import gc
import importlib
import os
import signal
import sys
from contextlib import nullcontext
from unittest import mock

# The main process decides how a run ends, also when Ctrl-C reaches the whole group.
signal.signal(signal.SIGINT, signal.SIG_IGN)
for _library in ("OMP", "MKL", "OPENBLAS"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"
gc.disable()
# TorchRL counts the cards as it is imported. Where NVML cannot, as on a MIG slice, torch asks the driver, and
# no process that is forked from this one could then start CUDA.
_NATIVE = None if sys.platform == "darwin" else importlib.import_module("torch")._C
_HAS_CUDA = hasattr(_NATIVE, "_cuda_getDeviceCount")
with mock.patch.object(_NATIVE, "_cuda_getDeviceCount", return_value=0) if _HAS_CUDA else nullcontext():
    # On macOS, a process that has used the system's frameworks may crash once it is forked.
    for _module in () if sys.platform == "darwin" else ("toolkit.collect", "toolkit.learn", "toolkit.run"):
        importlib.import_module(_module)
gc.freeze()  # a worker's collections would otherwise copy every page that holds an object
gc.enable()
