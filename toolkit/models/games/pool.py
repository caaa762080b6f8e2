"""Earlier selves to train against."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from toolkit.models.games.players import Players


class Pool:
    """The last `size` versions of `players` that were added. Track it, so that a resume has them."""

    def __init__(self, players: Players, size: int) -> None:
        self._players, self._size = players, size
        self._members: list[dict[str, Tensor]] = []
        self._turns = 0
        self._mean: dict[str, Tensor] = {}
        self._in_mean = 0

    def add(self) -> None:
        """Keep the policies as they are now."""
        self._members = [*self._members, self._players.weights()][-self._size :]

    def next_rival(self) -> None:
        """Make the next member, in turn, the `rivals` of the players."""
        self._turns += 1
        member = self._members[self._turns % len(self._members)]
        renamed = {name.replace(".model.", ".rival.", 1): own for name, own in member.items()}
        self._players.load_state_dict(renamed, strict=False)

    def add_to_mean(self) -> None:
        """Count the policies, as they are now, in a mean of weights that is kept beside the members."""
        self._in_mean += 1
        for name, own in self._players.weights().items():
            self._mean[name] = self._mean.get(name, own.double()).lerp(own.double(), 1 / self._in_mean)

    def become_mean(self) -> None:
        """Give the policies that mean, and begin a new one."""
        self._players.load_state_dict(self._mean, strict=False)
        self._mean, self._in_mean = {}, 0

    def state_dict(self) -> dict[str, Any]:
        return {"members": self._members, "turns": self._turns, "mean": self._mean, "in_mean": self._in_mean}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._members, self._turns = list(state["members"]), state["turns"]
        self._mean, self._in_mean = dict(state.get("mean", {})), state.get("in_mean", 0)
