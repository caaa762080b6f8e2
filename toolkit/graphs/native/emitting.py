"""The few kinds of instruction that every lowering is written in."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.graphs.native.instructions import Instruction, Unsupported, looped

_ON_INTEGERS = {"copy", "add", "sub", "mul", "max", "min", "abs", "where", "eq", "ne", "lt", "le"}

Value = Tensor | float


class Emitter:
    def __init__(self) -> None:
        self.scratch: list[Tensor] = []  # all that was needed on the way
        self._instructions: list[Instruction] = []

    def _scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.scratch.append(torch.empty(shape, dtype=dtype))
        return self.scratch[-1]

    def _map(self, out: Tensor, operation: str, *values: Value, dtype: torch.dtype | None = None) -> Tensor:
        dtype = _arithmetic(dtype or out.dtype)
        if not (dtype.is_floating_point or operation in _ON_INTEGERS):
            raise Unsupported
        if operation in ("mul", "div") and not isinstance(values[1], Tensor) and values[1] == 1:
            operation, values = "copy", values[:1]
        tensors = [value if isinstance(value, Tensor) else constant_of(value, dtype) for value in values]
        self._instructions.append(looped(operation, dtype, out.shape, out, *tensors))
        return out

    def _new(self, operation: str, *values: Value) -> Tensor:
        """A result on the way, of the widest dtype among them."""
        tensors = [value for value in values if isinstance(value, Tensor)]
        shape = torch.broadcast_tensors(*tensors)[0].shape
        dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        return self._map(self._scratch(shape, dtype), operation, *values)

    def _fold(self, operation: str, source: Tensor, dims: Any, out: Tensor | None = None) -> Tensor:
        """Reduce into `out`, or into a new tensor that keeps the dimensions."""
        named = [dims] if isinstance(dims, int) else dims or range(source.ndim)
        folded = {dim % max(1, source.ndim) for dim in named}
        kept = [1 if axis in folded else size for axis, size in enumerate(source.shape)]
        out = self._scratch(kept, source.dtype) if out is None else out.view(kept)
        if not source.numel():
            raise Unsupported
        if out.numel() == source.numel():
            return self._map(out, "copy", source, dtype=source.dtype)
        self._map(
            out, "copy", 0 if operation == "add" else source[tuple(map(slice, kept))], dtype=source.dtype
        )
        dtype = _arithmetic(source.dtype if out.dtype == torch.bool else out.dtype)
        self._instructions.append(looped(operation, dtype, source.shape, out, out, source))
        return out


def _arithmetic(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.int64


def constant_of(value: float, dtype: torch.dtype) -> Tensor:
    if not (dtype.is_floating_point or (math.isfinite(value) and value == int(value))):
        raise Unsupported
    return torch.tensor(value, dtype=dtype)
