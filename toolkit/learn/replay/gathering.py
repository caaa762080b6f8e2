"""Reading a sample's rows from a log: on the card, if a copy of the log's wide columns fits there."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.graphs.gpu import upload
from toolkit.learn.replay.log import Log

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for the networks, which have yet to run
_BYTES_AT_ONCE = 64 << 20


class Rows(NamedTuple):
    """Stands for `log.read(key, numbers)`."""

    key: Any
    numbers: np.ndarray


class Gatherer:
    """The log stays whole on the host, so a save reads nothing back. Samples are the same either way."""

    def __init__(self, log: Log, keys: Collection[Any], device: torch.device, pin_memory: bool) -> None:
        self._log, self._keys, self._device, self._pin_memory = log, keys, device, pin_memory
        self._on_card: dict[Any, Tensor] | None = None  # until the log has columns
        self._sent = 0  # rows

    def gather(self, columns: Mapping[Any, np.ndarray | Rows]) -> dict[Any, Tensor]:
        if self._on_card is None:
            self._on_card = self._allocate()
        self._send_new_rows(self._on_card)
        sources, arrays = {}, {}
        for name, column in columns.items():
            if not isinstance(column, Rows):
                arrays[name] = column
            elif column.key in self._on_card:
                sources[name], arrays[name] = self._on_card[column.key], column.numbers % self._log.size
            else:
                arrays[name] = self._log.read(*column)
        arrived = self._upload(arrays)
        return arrived | {name: source[arrived[name]] for name, source in sources.items()}

    def _allocate(self) -> dict[Any, Tensor]:
        if self._device.type != "cuda":
            return {}
        columns = {key: torch.from_numpy(self._log.columns[key]) for key in self._keys}
        free, _ = torch.cuda.mem_get_info(self._device)
        if sum(column.nbytes for column in columns.values()) > _SHARE_OF_FREE_MEMORY * free:
            return {}
        return {key: torch.empty_like(column, device=self._device) for key, column in columns.items()}

    def _send_new_rows(self, on_card: dict[Any, Tensor]) -> None:
        log = self._log
        self._sent = max(self._sent, log.oldest)
        while on_card and self._sent < log.written:
            most = max(1, _BYTES_AT_ONCE // sum(log.columns[key][:1].nbytes for key in on_card))
            first = self._sent % log.size
            end = min(first + log.written - self._sent, first + most, log.size)
            for key, rows in self._upload({key: log.columns[key][first:end] for key in on_card}).items():
                on_card[key][first:end] = rows
            self._sent += end - first

    def _upload(self, arrays: Mapping[Any, np.ndarray]) -> dict[Any, Tensor]:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return upload(tensors, self._device, self._pin_memory)
