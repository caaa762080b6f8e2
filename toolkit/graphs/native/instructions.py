"""The rows of the kernels' table, and how tensors are laid out in them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.graphs.native.library import SOURCE

_OPERATIONS, _TYPES = (
    {name.lower(): code for code, name in enumerate(re.findall(r"\w+", names))}
    for kind in ("Operation", "Type")
    for names in re.findall(rf"enum {kind} {{(.*?)}}", SOURCE.read_text(), re.DOTALL)
)
DTYPES = {getattr(torch, name): code for name, code in _TYPES.items()}
_DIMENSIONS = _OPERANDS = 4
LONG_ROW = 16


class Unsupported(Exception):
    """The kernels cannot do this operation, so torch does."""


class Instruction(NamedTuple):
    """`tensors` are the output and then the inputs. Each has its `strides`, one for each of `sizes`."""

    operation: str
    dtype: torch.dtype
    sizes: Sequence[int]
    tensors: Sequence[Tensor]
    strides: Sequence[Sequence[int]]
    limit: int = 0
    step: int = 0

    def row(self, places: Sequence[tuple[int, int]]) -> list[int]:
        """`places` are each tensor's slot, and its offset there in bytes."""
        padding = _DIMENSIONS - len(self.sizes)
        row = [_OPERATIONS[self.operation], DTYPES[self.dtype], len(self.tensors), self.limit, self.step]
        row += [1] * padding + list(self.sizes)
        for tensor, strides, place in zip(self.tensors, self.strides, places, strict=True):
            row += [*place, DTYPES[tensor.dtype], *[0] * padding, *(s * tensor.itemsize for s in strides)]
        return row + [0] * (3 + _DIMENSIONS) * (_OPERANDS - len(self.tensors))


def looped(operation: str, dtype: torch.dtype, shape: Sequence[int], *tensors: Tensor) -> Instruction:
    """An instruction that visits all of `shape`, in as few and as long rows as the tensors' layouts allow."""
    strides = [tensor.expand(shape).stride() for tensor in tensors]
    axes = [(size, [own[axis] for own in strides]) for axis, size in enumerate(shape) if size != 1]
    leader = -1 if any(not steps[0] for _, steps in axes) else 0  # a reduction goes by its input's order
    merged: list[tuple[int, list[int]]] = []
    for size, steps in sorted(axes, key=lambda axis: -axis[1][leader]):
        if merged and merged[-1][1] == [size * step for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    if len(merged) > _DIMENSIONS:
        raise Unsupported
    if merged and merged[-1][0] < LONG_ROW:
        merged.sort(key=lambda axis: axis[0])
    by_tensor = [[steps[index] for _, steps in merged] for index in range(len(tensors))]
    return Instruction(operation, dtype, [size for size, _ in merged], tensors, by_tensor)


def by_rows(operation: str, *tensors: Tensor) -> Instruction:
    """An instruction for each last dimension of the first tensor, which must be dense whole vectors."""
    width = tensors[0].shape[-1]
    if width % LONG_ROW or not all(t.is_contiguous() and t.dtype == torch.float32 for t in tensors):
        raise Unsupported
    sizes = [tensors[0].numel() // width, width]
    return Instruction(operation, torch.float32, sizes, tensors, [[t.shape[-1], 1] for t in tensors])


def product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor, operation: str = "matmul") -> Instruction:
    """`out = left @ right + bias`, with or without a leading axis."""
    tensors = [t if t.ndim == 3 else t[None] for t in (out, left, right, bias.expand_as(out))]
    tensors = min(tensors, [tensors[index].mT for index in (0, 2, 1, 3)], key=_product_cost)
    strides = [[*tensor.stride(), 0] for tensor in tensors]
    return Instruction(operation, torch.float32, [*tensors[0].shape, left.shape[-1]], tensors, strides)


def _product_cost(tensors: Sequence[Tensor]) -> float:
    """About how many cycles. Vectors lie along the columns, and what is not dense there is moved singly."""
    out, _, right, bias = tensors
    (_, rows, columns), depth = out.shape, right.shape[1]
    singly = 2 * rows * (out.stride(2) != 1 or columns < LONG_ROW) + depth * (right.stride(2) != 1)
    singly += rows * (bias.stride(1) != 0 and bias.stride(2) != 1)
    return rows * depth * max(1, columns / 32) + 2 * singly * columns
