"""Instructions as the bytes that `kernels/table.h` describes."""

import struct
from collections.abc import Callable, Sequence

import torch

from toolkit.graphs.native.chains import Chain
from toolkit.graphs.native.instructions import BY_ROWS, DIMENSIONS, INDEXED, PRODUCTS, Instruction, Operand
from toolkit.graphs.native.library import constant, enumeration

DTYPES = {getattr(torch, name): code for name, code in enumeration("Type").items()}
_OPERATIONS, _OPERANDS = enumeration("Operation"), constant("OPERANDS")
_HEAD, _OPERAND = struct.Struct(f"{DIMENSIONS + 11}i4x"), struct.Struct(f"q{DIMENSIONS + 2}i")
ROW_BYTES = _HEAD.size + _OPERANDS * _OPERAND.size
_CYCLES_WORTH_A_THREAD = 8_000
_SLOW = {"tanh": 2, "exp": 1.5, "sigmoid": 2, "log": 20, "log1p": 20, "expm1": 20, "pow": 40}  # cycles each

Place = Callable[[Operand], tuple[int, int]]
"""Gives an operand's slot, and its offset there in bytes."""


def table_of(steps: Sequence[Instruction | Chain], place: Place) -> bytes:
    rows = []
    for step in steps:
        if isinstance(step, Instruction):
            rows.append(_row(step, place))
            continue
        head = Instruction("chain", torch.float32, (step.length,), ())
        rows.append(_row(head, place, members=len(step.members), parts=most_parts(step)))
        for start, member in step.members:
            rows.append(_row(member, _with_locals(step, place), start=start))
    return b"".join(rows)


def most_parts(step: Instruction | Chain) -> int:
    """How many threads it is worth."""
    if isinstance(step, Chain):
        cycles = sum(_cycles(member) for _, member in step.members)
    else:
        cycles = _cycles(step) if _free_axes(step) else 0
    return max(1, int(cycles / _CYCLES_WORTH_A_THREAD))


def _with_locals(chain: Chain, place: Place) -> Place:
    return lambda own: (-1 - chain.locals.index(own.memory), 0) if own.memory in chain.locals else place(own)


def _row(step: Instruction, place: Place, members: int = 0, start: int = 0, parts: int = 0) -> bytes:
    padding = DIMENSIONS - len(step.sizes)
    free_axes = sum(1 << (padding + axis) for axis in ([0] if members else _free_axes(step)))
    row = _HEAD.pack(
        *(_OPERATIONS[step.operation], DTYPES[step.dtype], len(step.operands), *[1] * padding, *step.sizes),
        *(step.limit, step.step, _OPERATIONS[step.finish], step.may_be_sparse, members, start),
        *(parts or most_parts(step), free_axes),
    )
    for own in step.operands:
        slot, offset = place(own)
        strides = [stride * own.dtype.itemsize for stride in own.strides]
        row += _OPERAND.pack(offset, slot, DTYPES[own.dtype], *[0] * padding, *strides)
    return row.ljust(ROW_BYTES, b"\0")


def _free_axes(step: Instruction) -> list[int]:
    if step.operation in INDEXED:
        return []
    if step.operation in BY_ROWS:
        return [0]
    return [axis for axis, stride in enumerate(step.operands[0].strides) if stride]


def _cycles(step: Instruction) -> float:
    if step.operation in PRODUCTS:
        batch, rows, columns, depth = step.sizes
        return batch * (rows * columns * depth / 14 + (rows * columns + (rows + columns) * depth) / 4)
    return step.count * _SLOW.get(step.operation, 0.3)
