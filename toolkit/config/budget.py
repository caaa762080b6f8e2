"""Defaults that follow `--frames`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Share:
    share: float
    most: int | None

    def of(self, frames: int) -> int:
        return max(1, min(round(self.share * frames), self.most or frames))

    def __repr__(self) -> str:
        return f"{self.share:.0%} of --frames" + (f", up to {self.most:,}" if self.most else "")


def share_of_frames(share: float, most: int | None = None) -> Any:
    """A default for a count of frames. A config holds the number itself, so a resume with more keeps it."""
    return Share(share, most)


def within_budget(default: Any, frames: int) -> Any:
    return default.of(frames) if isinstance(default, Share) else default
