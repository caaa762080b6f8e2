"""`toolkit compare`."""

from toolkit.experiments.comparing.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
