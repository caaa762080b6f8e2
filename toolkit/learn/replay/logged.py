"""A log's transitions, as the batches that one env would have given."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict

from toolkit.models import TensorDictAgent

_STEPS_AT_ONCE = 4096


def as_collected(log: TensorDict, agent: TensorDictAgent, gamma: float) -> Sequence[TensorDict]:
    returns, total = log["next", "reward"].flatten().tolist(), 0.0
    for row, starts in enumerate(log["is_init"].flatten().tolist()):
        total = returns[row] = returns[row] + gamma * total * (not starts)
    batch = log.copy()
    batch["discounted_return"], batch["env"] = torch.tensor(returns), torch.zeros(len(log), dtype=torch.int64)
    for side in (batch, batch["next"]) if agent.state_size else ():
        side["core_state"] = torch.zeros(agent.state_size).expand(len(log), -1)
    return agent.arrange(batch.unsqueeze(0)).split(_STEPS_AT_ONCE, 1)
