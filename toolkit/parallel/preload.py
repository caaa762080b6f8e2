"""Imported by the fork server alone, so that every worker starts with these modules loaded."""

import gc
import importlib
import os
import signal

# The main process decides how a run ends, also when Ctrl-C reaches the whole group.
signal.signal(signal.SIGINT, signal.SIG_IGN)
for _library in ("OMP", "MKL", "OPENBLAS"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"
gc.disable()
for _module in ("toolkit.collect", "toolkit.learn", "toolkit.run"):
    importlib.import_module(_module)
gc.freeze()  # a worker's collections would otherwise copy every page that holds an object
gc.enable()
