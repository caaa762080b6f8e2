"""Running an agent's encoder or recurrent core on samples from a `Replay`."""

import torch
from tensordict import TensorDict

from toolkit.models import TensorDictAgent
from toolkit.spaces import FEATURES


def add_features(agent: TensorDictAgent, batch: TensorDict, n_step: int) -> TensorDict:
    """Give `batch` the `features` that the networks read with `--encoder` or `--core`, and return it.

    Call it inside the update, so that the loss trains `agent.front`. The next features have no gradient.
    """
    front, after = agent.front, batch["next"]
    if not front.has_layers:
        return batch
    now, later = agent.by_leaf(batch), agent.by_leaf(after)
    if not front.state_size:
        batch[FEATURES], _ = front.step(now, None)
        with torch.no_grad():
            after[FEATURES], _ = front.step(later, None)
        return batch
    # The last steps' next observations carry a sequence on, so one pass gives the features of both sides.
    steps = batch.shape[1]
    window = {x.key: torch.cat([now[x.key], later[x.key][:, -n_step:]], 1) for x in front.leaves}
    features = front.unroll(window, batch["core_state"][:, 0])
    batch[FEATURES] = features[:, :steps]
    if n_step == 1:
        after[FEATURES] = features[:, 1:].detach()
    else:
        places = torch.arange(steps, device=features.device)[:, None] + batch["steps_to_next_obs"]
        after[FEATURES] = features.detach().gather(1, places.expand(-1, -1, features.shape[-1]))
    return batch
