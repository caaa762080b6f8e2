"""Matrix products: taking in the instruction that follows, and choosing which way round to work."""

import math
from collections.abc import Collection, Sequence
from typing import TypeGuard

import torch

from toolkit.graphs.native.instructions import LONG_ROW, PRODUCTS, Instruction, Operand, Step
from toolkit.graphs.native.library import constant
from toolkit.graphs.native.simplifying import Uses

_FINISHES = ("relu", "relu_slope", "tanh_slope")
_MOST_COLUMNS_TO_DOT, _MOST_DOTTED = 4, constant("MOST_DOTTED")


def with_finishes(steps: Sequence[Step], private: Collection[int]) -> list[Step]:
    """A product whose only reader adds a bias, activates or transposes does so itself, in its place."""
    uses, fused = Uses(steps), dict(enumerate(steps))
    for place in range(len(steps)):
        step = fused[place]
        if not (isinstance(step, Instruction) and step.operation in PRODUCTS):
            continue
        result = step.operands[0].memory
        if result not in private or uses.writes[result] != [place] or len(uses.reads[result]) != 1:
            continue
        [later] = uses.reads[result]
        reader = fused[later]
        if not isinstance(reader, Instruction) or uses.are_written(step.reads, place, later):
            continue
        if (both := _joined(step, reader)) is not None:
            del fused[place]
            fused[later] = both
    return list(fused.values())


def _joined(product: Instruction, reader: Instruction) -> Instruction | None:
    if not reader.is_elementwise or any(own.dtype != torch.float32 for own in reader.operands):
        return None
    result, inputs = product.operands[0], product.operands[1:]
    has_tables = product.operation == "matmul_of_windows"
    [index] = [i for i, own in enumerate(reader.operands) if own.memory == result.memory]
    others = [own for i, own in enumerate(reader.operands) if i != index]
    found = [_on_axes_of(product, reader.sizes, reader.operands[index], own) for own in others]
    operands = [own for own in found if own is not None]
    if len(operands) < len(found) or reader.writes[0] in reader.reads:
        return None
    out, *beside = operands
    if has_tables and out.strides[2] != 1:  # it cannot be turned to suit
        return None
    if reader.operation == "copy":
        return product._replace(operands=(out, *inputs))
    if product.finish != "copy":
        return None
    has_bias = len(inputs) == (5 if has_tables else 3)
    if reader.operation == "add" and not has_bias:
        return product._replace(operands=(out, *inputs, *beside))
    if reader.operation in _FINISHES and index == 1 and not (beside and has_bias):
        return product._replace(operands=(out, *inputs, *beside), finish=reader.operation)
    return None


def _on_axes_of(product: Instruction, sizes: Sequence[int], read: Operand, other: Operand) -> Operand | None:
    """`other` is visited in step with `read`, which is the result. None if no strides can say so."""
    result = product.operands[0]
    if (
        read.offset
        or result.offset
        or not math.prod(sizes) == math.prod(product.sizes[:3]) == result.capacity
    ):
        return None
    strides = []
    for size, stride in zip(product.sizes, result.strides, strict=True):
        if not stride:
            strides.append(0)
            continue
        for length, step, wanted in zip(sizes, read.strides, other.strides, strict=True):
            if step and stride % step == 0 and (step * length) % (stride * size) == 0:
                strides.append(stride // step * wanted)
                break
        else:
            return None
    return other._replace(strides=tuple(strides))


def arranged(steps: Sequence[Step]) -> list[Step]:
    """Each product turned its faster way, and told if it may skip zeros."""
    instructions = [step for step in steps if isinstance(step, Instruction)]
    sparse = {own.writes[0] for own in instructions if {own.operation, own.finish} & {"relu", "relu_slope"}}
    for own in instructions:
        if own.operation == "copy" and own.reads[0] in sparse:
            sparse.update(own.writes)
    turned = [_turned_best_way(step) for step in steps]
    return [
        step._replace(may_be_sparse=True) if _has_zeros_to_skip(step, sparse) else step for step in turned
    ]


def _has_zeros_to_skip(step: Step, sparse: Collection[int]) -> TypeGuard[Instruction]:
    if not (isinstance(step, Instruction) and step.operation in ("matmul", "matmul_of_windows")):
        return False
    return step.reads[0] in sparse and min(step.sizes[1:]) >= LONG_ROW


def _turned_best_way(step: Step) -> Step:
    if not (isinstance(step, Instruction) and step.operation in ("matmul", "matmul_of_pairs")):
        return step
    ways = [step, _transposed(step)]
    for way in sorted(ways, key=lambda own: own.sizes[2]):
        _, _, columns, depth = way.sizes
        is_dense = way.operands[1].strides[3] == 1 and depth % LONG_ROW == 0
        if (
            step.operation == "matmul"
            and is_dense
            and columns <= min(_MOST_COLUMNS_TO_DOT, _MOST_DOTTED / depth)
        ):
            return way._replace(operation="dots")
    return min(ways, key=_cycles)


def _transposed(product: Instruction) -> Instruction:
    def swapped(values: Sequence[int]) -> tuple[int, ...]:
        return values[0], values[2], values[1], values[3]

    out, left, right, *rest = [own._replace(strides=swapped(own.strides)) for own in product.operands]
    return product._replace(sizes=swapped(product.sizes), operands=(out, right, left, *rest))


def _cycles(product: Instruction) -> float:
    """Roughly. Vectors lie along the columns, and what is not dense there is moved singly."""
    (_, rows, columns, depth), (out, _, right, *rest) = product.sizes, product.operands
    singly = 2 * rows * (out.strides[2] != 1 or columns < LONG_ROW / 2)
    singly += sum(2 * rows for own in rest if own.strides[1] and own.strides[2] != 1)
    if right.strides[2] != 1:
        singly += depth // 4 if right.strides[3] == 1 else depth
    return max(rows, 4) * depth * max(0.7, columns / LONG_ROW) + 2 * singly * columns
