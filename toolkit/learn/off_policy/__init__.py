"""What the off-policy recipes share: their settings and their replay memory."""

import warnings

from toolkit.learn.off_policy.config import OffPolicyConfig
from toolkit.learn.off_policy.replay import Replay

__all__ = ["OffPolicyConfig", "Replay"]

# `SoftUpdate` takes a `tau` above 0.5 for a mistaken `eps`, though 1 is how a whole copy is asked for.
warnings.filterwarnings("ignore", "Found an eps value < 0.5")
