"""`toolkit sweep`."""

from toolkit.experiments.sweeping.plan import Sweep, sweep

__all__ = ["Sweep", "sweep"]
