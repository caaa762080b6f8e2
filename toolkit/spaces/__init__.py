"""An env's spaces as tensors, and as stored data."""

from toolkit.spaces.layout import MASK, Arrays, Leaf, Path, Spaces, choice_counts

__all__ = ["MASK", "Arrays", "Leaf", "Path", "Spaces", "choice_counts"]
