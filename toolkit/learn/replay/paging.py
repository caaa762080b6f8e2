"""Saving a log's rows in pages, which a run writes once and its checkpoints share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from toolkit.learn.replay.log import Log
from toolkit.store.pages import Pages

Page = tuple[int, int, Any]  # its first row, its end, and the name of its file or else the rows themselves


class Paging:
    def __init__(self, log: Log, page_rows: int) -> None:
        self._log, self._page_rows = log, page_rows
        self._written: dict[int, tuple[int, str]] = {}  # by a page's end: its first row and its name

    def save(self, start: int, end: int, files: Pages | None) -> list[Page]:
        """Whole pages go to `files`, if there are any."""
        self._written = {last: page for last, page in self._written.items() if last > start}
        if start == end:
            return []
        size = self._page_rows
        edges = [start, *range(start - start % size + size, end, size), end]
        return [self._page(first, last, files) for first, last in itertools.pairwise(edges)]

    def load(self, oldest: int, pages: Sequence[Page], fetch: Callable[[str], Any]) -> int:
        """Into an empty log. Returns how many rows were in files that `fetch` could not give."""
        log, lost = self._log, 0
        log.skip_to(oldest)
        for first, end, page in pages:
            rows = fetch(page) if isinstance(page, str) else page
            if rows is None:
                lost += end - log.written
                log.skip_to(end)
                continue
            log.append({key: column.numpy()[log.written - first :] for key, column in rows.items()})
            if isinstance(page, str):
                self._written[end] = (first, page)
        return lost

    def _page(self, first: int, end: int, files: Pages | None) -> Page:
        known = self._written.get(end)
        if files and known and known[0] <= first and files.has(known[1]):
            return known[0], end, known[1]
        numbers = np.arange(first, end)
        rows = {key: torch.from_numpy(self._log.read(key, numbers)) for key in self._log.columns}
        if files is None or end % self._page_rows:
            return first, end, rows
        self._written[end] = (first, files.put(rows))
        return first, end, self._written[end][1]
