"""What an agent's code does with made-up weights and observations, by which to tell that it has changed."""

import copy
import math
import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs import unchecked_distributions
from toolkit.models.actor import Actor
from toolkit.models.agent import Agent
from toolkit.parallel.isolation import generators_kept, seed_globals
from toolkit.spaces import Arrays, Spaces

_ROWS, _STEPS, _MOST_COLUMNS, _TOLERANCE = 16, 2, 32, 1e-3
Probe = dict[str, Tensor]


def probe(agent: Agent) -> Probe:
    """Its greedy decisions. They are empty for an agent that cannot be copied, or fails on such numbers."""
    with generators_kept(), torch.no_grad(), unchecked_distributions(), np.errstate(all="ignore"):
        seed_globals(0)
        torch.default_generator.manual_seed(0)
        try:
            double = copy.deepcopy(agent).cpu().eval()
            _fill(double)
            actor = Actor(double, _ROWS)
            decisions = [actor.act(_observations(agent.spaces, step), None) for step in range(_STEPS)]
        except Exception:
            return {}
    rows = {str(key): np.reshape(own, (_ROWS, -1))[:, :_MOST_COLUMNS] for key, own in decisions[-1].items()}
    return {key: torch.tensor(own.astype(np.float32)) for key, own in rows.items()}


def acts_alike(before: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> bool:
    """One row may differ, because rounding decides between options that are nearly equal."""
    differs = torch.zeros(_ROWS, dtype=torch.bool)
    for key in before.keys() & now.keys():
        if before[key].shape != now[key].shape:
            return False
        margin = _TOLERANCE * float(before[key].nan_to_num(0, 0, 0).abs().median())
        differs |= ~torch.isclose(now[key], before[key], _TOLERANCE, margin, equal_nan=True).all(1)
    return int(differs.sum()) <= 1


def _generator(name: str) -> np.random.RandomState:
    """NumPy promises that this kind gives the same numbers in every version."""
    return np.random.RandomState(zlib.crc32(name.encode(errors="replace")))


def _fill(agent: Agent) -> None:
    """All that a checkpoint would replace. A buffer may be a variance or an index."""
    weights = {name for name, _ in agent.named_parameters(remove_duplicate=False)}
    for name, tensor in agent.state_dict().items():
        if not isinstance(tensor, Tensor):
            continue
        if not tensor.is_floating_point():
            tensor.fill_(tensor.dtype == torch.bool)
            continue
        values = torch.as_tensor(_generator(name).uniform(-1, 1, tuple(tensor.shape)))
        inputs = math.prod(tensor.shape[1:]) if tensor.ndim > 1 else 8
        tensor.copy_(values * math.sqrt(3 / max(1, inputs)) if name in weights else 1 + values / 2)


def _observations(spaces: Spaces, step: int) -> Arrays:
    arrays = spaces.empty_observations(_ROWS)
    for leaf in spaces.leaves:
        generator, shape = _generator(f"{leaf.key} {step}"), arrays[leaf.key].shape
        if leaf.kind == "vector":
            sizes = np.geomspace(0.1, 10, _ROWS).reshape(-1, *[1] * len(leaf.shape))
            low, high = (getattr(leaf.space, *side) for side in (("low", 0), ("high", 1)))
            arrays[leaf.key][...] = (sizes * generator.standard_normal(shape)).clip(low, high)
        else:
            low, high = spaces.discrete_ranges.get(leaf.key, (0, 255))
            arrays[leaf.key][...] = generator.randint(low, high + 1, shape)
    return arrays
