"""Whether changes to what a function reads are rare enough to trace it again after each."""

import dataclasses
from collections.abc import Mapping

_MOST_IN_A_ROW = 3


@dataclasses.dataclass
class History:
    """It goes by counts, and a run saves it, so that a resumed run takes the same path."""

    calm: int = 0  # calls since the last change
    changes: int = 0  # that each came soon after the one before

    @property
    def keeps_changing(self) -> bool:
        return self.changes >= _MOST_IN_A_ROW

    def add_change(self, worth_a_trace: int) -> None:
        is_rare = self.calm >= worth_a_trace and not self.keeps_changing
        self.calm, self.changes = 0, 1 if is_rare else self.changes + 1

    def state_dict(self) -> dict[str, int]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.calm, self.changes = state["calm"], state["changes"]
