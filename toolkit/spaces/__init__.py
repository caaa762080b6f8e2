"""An env's spaces as tensors, and as stored data."""

from toolkit.spaces.layout import FEATURES, MASK, Arrays, Leaf, Path, Spaces, choice_counts

__all__ = ["FEATURES", "MASK", "Arrays", "Leaf", "Path", "Spaces", "choice_counts"]
