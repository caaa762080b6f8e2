"""A trained model as a user deploys it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Tuple
from torch import Tensor

from toolkit.errors import InputError
from toolkit.models.agent import Agent
from toolkit.models.deployed import Normalizers, extra_output, normalized
from toolkit.spaces import MASK, Arrays, Leaf


class _Rows:
    """Some episodes that are being played side by side."""

    def __init__(self, agent: Agent, count: int) -> None:
        self.actor, self.is_init = agent.acting(count), np.ones(count, bool)


class Policy:
    """Takes raw observations and gives legal actions. Get one from `toolkit.load_policy`.

    An observation that is misshapen, NaN or infinite raises an `InputError`, and changes nothing.
    """

    def __init__(self, model: Agent, seed: int | None = None) -> None:
        self._agent, self._one = model, _Rows(model, 1)
        self._many: _Rows | None = None
        self._generator = np.random.default_rng(seed)
        self._normalizers: Normalizers = {}
        self.observation_space = model.spaces.observation_space
        self.action_space = model.spaces.action_space

    def reset(self, rows: Any = None) -> None:
        """Call at the start of each episode. `rows`, as indices or flags, picks some of `act_batch`'s."""
        if rows is None:
            self._one.is_init, self._many = np.ones(1, bool), None
        elif self._many and len(rows := np.atleast_1d(rows)):
            try:
                self._many.is_init[rows] = True
            except IndexError:
                raise InputError(
                    f"rows must be indices or flags of {len(self._many.is_init)} rows."
                ) from None

    def act(self, observation: Any, mask: Any = None, sample: bool = False) -> Any:
        """The most likely action, or a sampled one. `mask` is true for each discrete action allowed."""
        inputs = self._inputs(observation, mask, self._agent.actor_leaves)
        return self._agent.spaces.env_actions(self._decide(self._one, inputs, sample))[0]

    def act_batch(self, observations: Any, masks: Any = None, sample: bool = False) -> Any:
        """An action for each row: an array, or a list if an action is a Dict or a Tuple.

        `observations` is a list of them, or has a leading axis in each array. A recurrent policy keeps a
        state for each row, apart from that of `act`.
        """
        spaces, leaves = self._agent.spaces, self._agent.actor_leaves
        if isinstance(observations, list) and leaves[0].path:
            observations = _side_by_side(observations, spaces.observation_space)
        try:
            count = len(leaves[0].pick(observations))
        except (KeyError, IndexError, TypeError):
            raise InputError(f"{leaves[0].key} is missing, or has no leading axis of rows.") from None
        if not count:
            return np.zeros((0, *(spaces.action_space.shape or ())), spaces.action_space.dtype)
        inputs = self._inputs(observations, masks, leaves, count)
        if self._many is None or len(self._many.is_init) != count:
            if self._many and self._agent.state_size:
                raise InputError(
                    f"This policy holds a state for each of {len(self._many.is_init)} rows, and got {count}. "
                    "Call reset() first, or keep every episode in its row."
                )
            self._many = _Rows(self._agent, count)
        actions = spaces.env_actions(self._decide(self._many, inputs, sample))
        return actions if spaces.action_parts[0][0] else np.asarray(actions)

    def probabilities(self, observation: Any, mask: Any = None) -> np.ndarray:
        """The chance of each discrete action, in the order of a mask. Like `value`, it moves no state."""
        inputs = self._inputs(observation, mask, self._agent.actor_leaves)
        return self._output("probabilities", inputs)[0].numpy(force=True)

    def value(self, observation: Any, mask: Any = None) -> float:
        """The critic's estimate of the discounted return, in the env's own reward units.

        It does not move a recurrent policy's state, so call it before `act` on the same observation. A
        `dqn` policy values its best legal action, so it needs the `mask` that `act` does. Policies of `sac`,
        `csac`, `td3`, `iql`, `reinforce` and `bc` hold no critic, and refuse.
        """
        inputs = self._inputs(observation, mask, self._agent.spaces.leaves, needs_mask=False)
        return self._output("value", inputs).item()

    def _decide(self, rows: _Rows, inputs: Arrays, sample: bool) -> np.ndarray:
        actions = rows.actor.play(inputs, self._generator if sample else None, rows.is_init)
        rows.is_init = np.zeros_like(rows.is_init)
        return actions

    @torch.no_grad()
    def _output(self, name: str, inputs: Arrays) -> Tensor:
        inputs = inputs | {"core_state": self._one.actor.state * ~self._one.is_init[:, None]}
        tensors = {key: torch.tensor(array, device=self._agent.device) for key, array in inputs.items()}
        return extra_output(self._agent, name, tensors)

    def _inputs(
        self, given: Any, masks: Any, leaves: Sequence[Leaf], *count: int, needs_mask: bool = True
    ) -> Arrays:
        """From one observation, or with a `count` from that many."""
        spaces = self._agent.spaces
        arrays = spaces.empty_observations(*count or [1])
        for leaf in leaves:
            with np.errstate(over="ignore", invalid="ignore"):
                values = arrays[leaf.key][:] = leaf.read(given, *count)
            low, high = spaces.discrete_ranges.get(leaf.key, (None, None))
            is_fine = np.isfinite(arrays[leaf.key]) if low is None else (values >= low) & (values <= high)
            if not is_fine.all():
                where = f" in row {np.argwhere(~is_fine)[0, 0]}" if count else ""
                fault = "NaN or infinite" if low is None else f"outside its space, {leaf.space}"
                raise InputError(f"{leaf.key}{where} is {fault}.")
        if masks is None and spaces.masked and spaces.mask_in_observation:
            masks = given.get(MASK)
            if masks is None and needs_mask:
                raise InputError(f"The observation has no {MASK}. Add it, or pass the mask beside it.")
        if masks is not None:
            arrays[MASK] = np.array([spaces.mask_row(mask) for mask in (masks if count else [masks])])
            if count and len(masks) != count[0]:
                raise InputError(f"There are {len(masks)} masks for {count[0]} observations.")
            if not spaces.allows_an_action(arrays[MASK]).all():
                raise InputError("The mask allows no action: for each choice, one must be true.")
        return normalized_arrays(arrays, self._normalizers)


def _side_by_side(rows: list[Any], space: Any) -> Any:
    """A list of nested observations as one, with lists for leaves. A part that some row lacks is left out."""
    if not isinstance(space, Dict | Tuple):
        return rows
    parts = {}
    for key in space.spaces if isinstance(space, Dict) else range(len(space)):
        with suppress(KeyError, IndexError, TypeError):
            parts[key] = _side_by_side([row[key] for row in rows], space.spaces[key])  # type: ignore[index]
    return parts


def normalized_arrays(arrays: Arrays, normalizers: Normalizers) -> Arrays:
    tensors = {key: torch.from_numpy(arrays[key]) for key in normalizers if key in arrays}
    return arrays | {key: tensor.numpy() for key, tensor in normalized(tensors, normalizers).items()}
