"""Reading a pickle as data. Nothing that it names is imported or called: such things become `Record`s."""

import dataclasses
import pickletools
from typing import IO, Any

_MOST_OPERATIONS = 2_000_000
_LITERALS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY: dict[str, Any] = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list}
_VALUES = (
    "INT",
    "LONG1",
    "LONG4",
    "INT1",
    "INT2",
    "FLOAT",
    "UNICODE",
    "UNICODE8",
    "STRING",
    "BYTES",
    "BYTES8",
)


@dataclasses.dataclass(eq=False)
class Record:
    """What would have been made by calling `name` with `arguments`, and then given `state` and `items`."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = dataclasses.field(default_factory=dict)


def read(file: IO[bytes]) -> Any:
    """The next pickle in `file`. A faulty one raises a ValueError, LookupError or the like."""
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        name, marked = opcode.name, []
        if pickletools.markobject in opcode.stack_before:
            marked, stack = stack, below.pop()
        if count > _MOST_OPERATIONS:
            raise ValueError(f"it has over {_MOST_OPERATIONS:,} parts")
        if name == "MARK":
            below.append(stack)
            stack = []
        elif name in _LITERALS or name in _EMPTY:
            stack.append(_LITERALS[name] if name in _LITERALS else _EMPTY[name]())
        elif name.endswith(_VALUES) or name in ("LONG", "BYTEARRAY8"):
            stack.append(argument)
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])  # type: ignore[index]
        elif name in ("TUPLE1", "TUPLE2", "TUPLE3"):
            stack[-int(name[-1]) :] = [tuple(stack[-int(name[-1]) :])]
        elif name in ("TUPLE", "FROZENSET", "LIST"):
            stack.append(marked if name == "LIST" else tuple(marked))
        elif name != "POP_MARK":
            _build(name, argument, stack, marked)
    return stack.pop()


def _build(name: str, argument: Any, stack: list[Any], marked: list[Any]) -> None:
    if name in ("GLOBAL", "STACK_GLOBAL"):
        stack.append(
            Record(_text(argument.rpartition(" ")[2] if argument else [stack.pop(), stack.pop()][0]))
        )
    elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        arguments = [stack.pop() for _ in range(1 + (name == "NEWOBJ_EX"))][-1]
        stack[-1] = Record(stack[-1].name, tuple(arguments))
    elif name == "BINPERSID":
        stack[-1] = Record("persistent", tuple(stack[-1]))
    elif name == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif name in ("SETITEM", "SETITEMS"):
        flat = marked if name == "SETITEMS" else [stack.pop(), stack.pop()][::-1]
        # Only names and numbers are looked up, and hashing a deeply nested key could take for ever.
        pairs = [
            (key, value)
            for key, value in zip(flat[::2], flat[1::2], strict=True)
            if isinstance(key, str | int)
        ]
        (stack[-1].items if isinstance(stack[-1], Record) else stack[-1]).update(pairs)
    elif name in ("APPEND", "APPENDS", "ADDITEMS"):
        added = [stack.pop()] if name == "APPEND" else marked
        if isinstance(stack[-1], list):
            stack[-1] += added
    elif name == "POP":
        stack.pop()
    elif name not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
        raise ValueError(f"it has the pickle operation {name}")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value
