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

    def add(self) -> None:
        """Keep the policies as they are now."""
        self._members = [*self._members, self._players.weights()][-self._size :]

    def next_rival(self) -> None:
        """Make the next member, in turn, the `rivals` of the players."""
        self._turns += 1
        member = self._members[self._turns % len(self._members)]
        renamed = {name.replace(".model.", ".rival.", 1): own for name, own in member.items()}
        self._players.load_state_dict(renamed, strict=False)

    def state_dict(self) -> dict[str, Any]:
        return {"members": self._members, "turns": self._turns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._members, self._turns = list(state["members"]), state["turns"]
