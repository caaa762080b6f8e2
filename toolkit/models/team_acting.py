"""Running a `Team` one step at a time. Each policy acts once, for all its agents in all the envs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from toolkit.graphs.gpu import GpuOptions
from toolkit.models.distribution import choose, draw_noise
from toolkit.spaces import MASK, Arrays
from toolkit.spaces.team import PRESENT

if TYPE_CHECKING:
    from toolkit.models.team import Team


class TeamActing:
    def __init__(self, team: "Team", envs: int, gpu: GpuOptions) -> None:
        self._team, self._spaces = team, team.spaces
        self._actors = [(own, own.model.acting(envs * len(own.names), gpu)) for own in team._members]
        self._edges = np.cumsum(team.state_sizes)[:-1]
        self.state = np.zeros((envs, team.state_size), np.float32)

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        scale = np.ones(self._spaces.output_width, np.float32)
        for own, _ in self._actors:
            if (std := own.model.action_std()) is not None:
                scale[own.places["outputs"][:, -own.model.spaces.continuous :]] = std.cpu().numpy()
        return scale * np.stack([draw_noise(self._spaces, generator, count) for generator in generators], 1)

    def act(
        self, observations: Arrays, noise: np.ndarray | None, is_init: np.ndarray | None = None
    ) -> Arrays:
        count = len(present := observations[PRESENT])
        before = self.state if is_init is None else self.state * ~is_init[:, None]
        outputs, states = np.empty((count, self._spaces.output_width), np.float32), []
        for (own, actor), state in zip(self._actors, np.split(before, self._edges, 1), strict=True):
            shape, places = (count, len(own.names)), own.places
            stacks = {key: np.stack([observations[k] for k in keys], 1) for key, keys in own.keys.items()}
            stacks |= {MASK: observations[MASK][:, places["masks"]]} if MASK in observations else {}
            rows = {key: stack.reshape(count * shape[1], *stack.shape[2:]) for key, stack in stacks.items()}
            if state.size:
                actor.state = state.reshape(count * shape[1], -1)
            outputs[:, places["outputs"]] = actor.act(rows, None)["outputs"].reshape(*shape, -1)
            if state.size:  # an agent that is absent starts afresh when it joins
                states.append(actor.state.reshape(*shape, -1) * present[:, places["agents"], None])
        decision = {
            "outputs": outputs,
            "action": choose(self._spaces, outputs if noise is None else outputs + noise),
        }
        if states:
            self.state = np.concatenate([state.reshape(count, -1) for state in states], 1)
            decision |= {"core_state": before, "next_core_state": self.state}
        return decision

    def finish(self, decisions: Arrays) -> Arrays:
        outputs, action = decisions.pop("outputs"), decisions["action"]
        log_probs = np.empty((*action.shape[:-1], len(self._spaces.agents)), np.float32)
        for own, actor in self._actors:
            parts = {
                "outputs": outputs[..., own.places["outputs"]],
                "action": action[..., own.places["actions"]],
            }
            log_probs[..., own.places["agents"]] = actor.finish(parts)["action_log_prob"]
        return decisions | {"action_log_prob": log_probs}
