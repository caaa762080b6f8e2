"""The replay memory of the off-policy recipes."""

import warnings

from toolkit.learn.replay.memory import Replay

__all__ = ["Replay"]

# `SoftUpdate` takes a `tau` above 0.5 for a mistaken `eps`, though 1 is how a whole copy is asked for.
warnings.filterwarnings("ignore", "Found an eps value < 0.5")
