"""What the kernels are told to do: an operation, the places that it visits, and where its operands lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.graphs.native.library import constant
from toolkit.graphs.recording import memory_of

DIMENSIONS = constant("DIMENSIONS")
LONG_ROW = 16
PRODUCTS = ("matmul", "matmul_of_pairs", "matmul_of_windows", "dots")
INDEXED = ("gather", "scatter", "scatter_add")
BY_ROWS = ("standardize", "standardize_slope")


class Unsupported(Exception):
    """The kernels cannot do this operation, so torch does."""


class Operand(NamedTuple):
    """The offset and strides count elements."""

    memory: int
    offset: int
    strides: tuple[int, ...]
    dtype: torch.dtype
    storage: Any  # held, so that no other gets the same `memory`

    @classmethod
    def of(cls, tensor: Tensor, strides: Sequence[int]) -> "Operand":
        offset = int(tensor.storage_offset())
        return cls(memory_of(tensor), offset, tuple(strides), tensor.dtype, tensor.untyped_storage())

    @property
    def capacity(self) -> int:
        """The elements in all of its memory."""
        return self.storage.nbytes() // self.dtype.itemsize

    def moved(self, to: "Operand") -> "Operand":
        """The same view, if its memory began at `to`."""
        return self._replace(memory=to.memory, offset=to.offset + self.offset, storage=to.storage)


class Instruction(NamedTuple):
    """`operands` are the output and then the inputs. Each has a stride for each of `sizes`."""

    operation: str
    dtype: torch.dtype
    sizes: tuple[int, ...]
    operands: tuple[Operand, ...]
    limit: int = 0  # of an index
    step: int = 0
    finish: str = "copy"  # what a product does to its results
    may_be_sparse: bool = False  # whether a ReLU made a product's left matrix

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)

    @property
    def reads(self) -> list[int]:
        return [operand.memory for operand in self.operands[1:]]

    @property
    def writes(self) -> list[int]:
        if self.operation == "standardize":  # it also gives the mean and the scale
            return [self.operands[index].memory for index in (0, 2, 3)]
        return [self.operands[0].memory]

    @property
    def is_elementwise(self) -> bool:
        is_reduction = 0 in self.operands[0].strides
        return not is_reduction and self.operation not in (*PRODUCTS, *INDEXED, *BY_ROWS)


class Call(NamedTuple):
    """An operation that is left to torch, with the tensors of the rehearsal."""

    operation: Any
    arguments: Any
    options: Any
    reads: list[int]
    writes: list[int]
    made: dict[int, Tensor]  # by their place among its results


Step = Instruction | Call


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
    if len(merged) > DIMENSIONS:
        raise Unsupported
    if merged and merged[-1][0] < LONG_ROW:
        merged.sort(key=lambda axis: axis[0])
    operands = [Operand.of(tensor, [steps[i] for _, steps in merged]) for i, tensor in enumerate(tensors)]
    return Instruction(operation, dtype, tuple(size for size, _ in merged), tuple(operands))


def by_rows(operation: str, *tensors: Tensor) -> Instruction:
    """An instruction for each last dimension of the first tensor, which must be dense whole vectors."""
    width = tensors[0].shape[-1]
    if width % LONG_ROW or not all(t.is_contiguous() and t.dtype == torch.float32 for t in tensors):
        raise Unsupported
    operands = tuple(Operand.of(tensor, [tensor.shape[-1], 1]) for tensor in tensors)
    return Instruction(operation, torch.float32, (tensors[0].numel() // width, width), operands)


def product(operation: str, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Instruction:
    """`out = left @ right + bias`, with or without a leading axis. It visits batch, row, column and depth."""
    tensors = [out[..., None], left[..., None, :], right.mT[..., None, :, :]]
    if bias is not None:
        tensors.append(bias.expand_as(out)[..., None])
    sizes = (*(1, *out.shape)[-3:], left.shape[-1])
    operands = []
    for tensor in tensors:
        strides = zip(sizes, tensor.expand(sizes).stride(), strict=True)
        operands.append(Operand.of(tensor, [stride if size > 1 else 0 for size, stride in strides]))
    return Instruction(operation, torch.float32, sizes, tuple(operands))
