"""Reading a pickle as data. Nothing that it names is imported or called: such things become `Record`s."""

import itertools
import pickle
import pickletools
from typing import IO, Any

_MOST_OPERATIONS = 100_000


class Record:
    """What would have been made by calling `name` with `arguments`, and then given `state` and `items`."""

    name = ""
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.items = arguments, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, items: Any) -> None:
        """No list that a file's class holds is needed."""


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Record", (Record,), {"name": name})

    def persistent_load(self, identity: Any) -> Record:
        return Record(*identity)


def read(file: IO[bytes]) -> Any:
    """The next pickle in `file`. A faulty one raises an UnpicklingError, ValueError or the like."""
    start = file.tell()
    if next(itertools.islice(pickletools.genops(file), _MOST_OPERATIONS, None), None):
        raise ValueError(f"it has over {_MOST_OPERATIONS:,} parts")
    file.seek(start)
    return _Reader(file, encoding="latin-1").load()
