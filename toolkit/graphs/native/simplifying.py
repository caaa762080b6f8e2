"""Leaving out instructions whose results nobody reads, and copies that a change of address can replace.

`private` is the memory that only instructions use: no input, output or constant, and none that torch sees.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from toolkit.graphs.native.instructions import INDEXED, Call, Instruction, Operand, Step


class Uses:
    """Which steps touch each memory, by their places."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.reads: dict[int, list[int]] = defaultdict(list)
        self.writes: dict[int, list[int]] = defaultdict(list)
        for place, step in enumerate(steps):
            for memory in step.reads:
                self.reads[memory].append(place)
            for memory in step.writes:
                self.writes[memory].append(place)

    def are_written(self, memories: Iterable[int], after: int, until: int) -> bool:
        places = (self.writes[memory] for memory in memories)
        return any(bisect.bisect(own, after) < bisect.bisect(own, until) for own in places)


def without_unread(steps: Sequence[Step], private: Collection[int]) -> list[Step]:
    kept: list[Step] = []
    read: set[int] = set()
    for step in reversed(steps):
        if isinstance(step, Call) or any(own in read or own not in private for own in step.writes):
            kept.append(step)
            read.update(step.reads)
    return kept[::-1]


def reading_originals(steps: Sequence[Step], private: Collection[int]) -> list[Step]:
    """A copy's readers read its source, if neither changes before the last of them."""
    uses, kept, originals = Uses(steps), list[Step](), dict[int, Operand]()
    for place, step in enumerate(steps):
        step = _with_moves(step, originals)
        if isinstance(step, Instruction) and _is_dense_copy(step):
            copy, source = step.operands
            is_whole = copy.memory in private and copy.capacity == step.count
            last = max(uses.reads[copy.memory], default=place)
            is_settled = uses.writes[copy.memory] == [place]
            if is_whole and is_settled and not uses.are_written([source.memory], place, last):
                originals[copy.memory] = source
                continue
        kept.append(step)
    return kept


class _Touch(NamedTuple):
    place: int
    first: float  # element
    last: float
    writes: bool


def writing_in_place(steps: Sequence[Step], private: Collection[int]) -> list[Step]:
    """What is only made to be copied, as into a concatenation, is made there."""
    touches, homes, dropped = _touches(steps), dict[int, Operand](), set[int]()
    for place, step in enumerate(steps):
        step = _with_moves(step, homes)
        if not (isinstance(step, Instruction) and _is_dense_copy(step)):
            continue
        home, source = step.operands
        if source.memory not in private or source.capacity != step.count or source.memory == home.memory:
            continue
        own = touches[source.memory]
        born, ends = min(touch.place for touch in own), max(touch.place for touch in own)
        first, last = home.offset, home.offset + step.count - 1
        there = [t for t in touches[home.memory] if t.first <= last and t.last >= first and t.place != place]
        if any(born <= touch.place < place for touch in there):
            continue
        if any(touch.writes and place < touch.place <= ends for touch in [*own, *there]):
            continue
        touches[home.memory] += [t._replace(first=t.first + first, last=t.last + first) for t in own]
        homes[source.memory] = home
        dropped.add(place)
    return [_with_moves(step, homes) for place, step in enumerate(steps) if place not in dropped]


def _touches(steps: Sequence[Step]) -> dict[int, list[_Touch]]:
    found: dict[int, list[_Touch]] = defaultdict(list)
    for place, step in enumerate(steps):
        writes = step.writes
        if isinstance(step, Call) or step.operation in (*INDEXED, "matmul_of_windows"):
            for memory in [*step.reads, *writes]:
                found[memory].append(_Touch(place, 0, torch.inf, memory in writes))
            continue
        for own in step.operands:
            reach = sum((size - 1) * stride for size, stride in zip(step.sizes, own.strides, strict=True))
            found[own.memory].append(_Touch(place, own.offset, own.offset + reach, own.memory in writes))
    return found


def _is_dense_copy(step: Instruction) -> bool:
    if step.operation != "copy":
        return False
    return all(own.strides in ((), (1,)) and own.dtype == step.operands[0].dtype for own in step.operands)


def _with_moves(step: Step, moves: Mapping[int, Operand]) -> Step:
    if isinstance(step, Call) or not any(operand.memory in moves for operand in step.operands):
        return step
    operands = []
    for operand in step.operands:
        while operand.memory in moves:
            operand = operand.moved(moves[operand.memory])
        operands.append(operand)
    return step._replace(operands=tuple(operands))
