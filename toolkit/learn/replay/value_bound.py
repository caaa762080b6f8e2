"""How large a value the rewards so far could add up to."""

import numpy as np

from toolkit.learn.replay.hindsight import Hindsight
from toolkit.learn.replay.log import Columns
from toolkit.learn.replay.steps import REWARD, TERMINATED, after
from toolkit.spaces.layout import ACHIEVED


class ValueBound:
    """Each env's discounted sum of rewards. Like a critic's target, it goes on past a time limit."""

    def __init__(self, gamma: float, reward_clip: float | None) -> None:
        self._gamma, self._clip = gamma, reward_clip or np.inf
        self.sums: dict[int, float] = {}

    def largest(self, steps: Columns, hindsight: Hindsight | None) -> float:
        """The largest size that a sum reaches in `steps`."""
        largest = 0.0
        if hindsight:  # it pays for goals that no step may have reached yet
            reached = steps[after(ACHIEVED)]
            largest = min(float(abs(hindsight.rewards(reached, reached)).max()), self._clip)
        rewards = steps[REWARD].ravel().clip(-self._clip, self._clip)
        columns = (column.ravel().tolist() for column in (steps["env"], rewards, steps[TERMINATED]))
        for env, reward, has_ended in zip(*columns, strict=True):
            total = self._gamma * self.sums.get(env, 0.0) + reward
            self.sums[env] = 0.0 if has_ended else total
            largest = max(largest, abs(total))
        return largest
