"""Starting, seeding, watching and reaping processes, and sums across learner processes."""

from toolkit.parallel.ranks import Ranks

__all__ = ["Ranks"]
