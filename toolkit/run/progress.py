"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from toolkit.errors import notice

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._shown: dict[str, str] = {}
        self._last_line = (time.monotonic(), done)
        self._waited_for: set[str] = set()
        self._bar = None
        if _has_display():
            self._bar = tqdm(initial=done, total=total, unit=" frames", unit_scale=True, dynamic_ncols=True)

    def update(self, frames: int, row: Mapping[str, float], **words: str) -> None:
        self._shown |= words
        for label, key in (("return", "episode_return"), ("eval", "eval_return"), ("rating", "eval_rating")):
            if key in row:
                self._shown[label] = f"{row[key]:.4g}"
        if self._bar is not None:
            self._bar.set_postfix(self._shown, refresh=False)
            self._bar.update(min(frames, self._total) - self._bar.n)
            return
        then, frames_then = self._last_line
        now = time.monotonic()
        if now - then >= _SECONDS_BETWEEN_LINES or frames >= self._total > frames_then:
            self._last_line = (now, frames)
            scores = "".join(f", {label} {text}" for label, text in self._shown.items())
            notice(
                f"{frames:,}/{self._total:,} frames, {(frames - frames_then) / (now - then):,.0f}/s{scores}"
            )

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """Says what the run is doing in place of frames. Its time does not count towards the speed."""
        began = time.monotonic()
        if self._bar is not None:
            self._bar.display(f"{what}...")
        elif what not in self._waited_for:
            notice(f"{what}...")
        self._waited_for.add(what)
        try:
            yield
        finally:
            waited = time.monotonic() - began
            self._last_line = (self._last_line[0] + waited, self._last_line[1])
            if self._bar is not None:
                self._bar.last_print_t += waited
                self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _has_display() -> bool:
    # tqdm draws nothing on a terminal that reports no size, as some schedulers' do.
    is_terminal = sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).lines > 0
    return is_terminal or "ipykernel" in sys.modules
