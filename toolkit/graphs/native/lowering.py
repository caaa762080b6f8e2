"""Each of torch's operations as instructions for the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.graphs.native.convolutions import Convolutions
from toolkit.graphs.native.emitting import Value, constant_of
from toolkit.graphs.native.instructions import (
    Instruction,
    Unsupported,
    by_rows,
    looped,
    product,
)
from toolkit.graphs.native.table import DTYPES
from toolkit.graphs.recording import tensors_in

# Past these sizes torch is faster: it blocks for the outer caches, and has vector forms of all functions.
_MOST_ELEMENTS, _MOST_MULTIPLICATIONS, _MOST_BY_LIBM = 2**26, 2**32, 2**16
_BY_LIBM = ("log", "log1p", "expm1", "pow")
_MOST_BYTES = 2**31 - 1  # of a memory, because the table's strides have 32 bits
_ROWS_WORTH_TRANSPOSING = 32
_LEAST_SIDE_TO_HALVE = 96  # of a product; below it, rounding the inputs takes as long as it saves
_SAME = {name: name for name in ("mul", "div", "abs", "sqrt", "exp", "expm1", "tanh", "sigmoid")}
_SAME |= {name: name for name in ("log", "log1p", "where", "lerp")}
_SAME |= {"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min"}
_SAME |= {"tanh_backward": "tanh_slope"}
_FLIPPED = {"gt": "lt", "ge": "le"}
_CONSTANTS = {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones"}
_CONSTANTS |= {"new_full", "scalar_tensor", "arange", "lift_fresh_copy"}
_UNSET = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FOR_EACH = {"_foreach_lerp", "_foreach_mul", "_foreach_copy"}
_REDUCTIONS = {"sum": "add", "mean": "add", "amax": "max", "amin": "min", "max": "max", "min": "min"}
_REDUCTIONS |= {"any": "max", "all": "min"}


def has_wide_matrices(weights: Sequence[Tensor]) -> bool:
    """Whether `bfloat16` could change anything."""
    return any(t.is_cpu and t.ndim > 1 and min(t.shape[-2:]) >= _LEAST_SIDE_TO_HALVE for t in weights)


class Lowering(Convolutions):
    """Lowers one graph's operations, in order.

    A method `aten_NAME` takes that operation's results, and then its arguments. With `bfloat16`, the inputs
    of large matrix products are rounded to that. Their sums, and all else, stay float32.
    """

    def __init__(self, bfloat16: bool = False) -> None:
        super().__init__()
        self._bfloat16 = bfloat16
        self._dense: dict[tuple[Any, ...], Tensor | None] = {}

    def __call__(self, operation: Any, arguments: dict[str, Any], result: Any) -> list[Instruction]:
        """What fills `result`. `arguments` are in the schema's order."""
        name, self._instructions = operation.overloadpacket.__name__.removesuffix("_"), []
        if operation._schema.is_mutable:
            self._dense.clear()
        self.follow_pixels(operation, arguments, result)
        if operation.namespace != "aten" or any(argument.is_out for argument in operation._schema.arguments):
            raise Unsupported
        for tensor in tensors_in([arguments, result]):
            if not tensor.is_cpu or tensor.dtype not in DTYPES or tensor.numel() > _MOST_ELEMENTS:
                raise Unsupported
            if tensor.untyped_storage().nbytes() > _MOST_BYTES:
                raise Unsupported
        if name == "convolution_backward":  # any of its results may be None
            self.convolution_backward(result, *arguments.values())
        elif result is None and name in _FOR_EACH:
            for index, out in enumerate(arguments["self"]):
                own = {
                    key: value[index] if isinstance(value, list) else value
                    for key, value in arguments.items()
                }
                self._write(name.removeprefix("_foreach_"), own, out)
        elif results := tensors_in(result):
            self._write(name, arguments, *results)
        else:
            raise Unsupported
        if any(own.operation in _BY_LIBM and own.count > _MOST_BY_LIBM for own in self._instructions):
            raise Unsupported
        return [instruction for instruction in self._instructions if all(instruction.sizes)]

    def _write(self, name: str, arguments: dict[str, Any], out: Tensor, *more: Tensor) -> None:
        values = list(arguments.values())
        if method := getattr(self, f"aten_{name.lstrip('_')}", None):
            method(out, *more, *values)
        elif name in _CONSTANTS:
            first = out.flatten()[:1].clone()
            self._map(out, "copy", first.reshape(()) if out.numel() and (out == first).all() else out.clone())
        elif name in _SAME and not arguments.get("rounding_mode"):
            self._map(out, _SAME[name], *(value for value in values if value is not None))
        elif name in ("eq", "ne", "lt", "le", *_FLIPPED):
            ordered = values[::-1] if name in _FLIPPED else values
            self._map(out, _FLIPPED.get(name, name), *ordered, dtype=torch.result_type(*values))
        elif name in _REDUCTIONS and "other" not in arguments:
            self._reduction(name, out, values[0], arguments.get("dim"), *more)
        elif name not in _UNSET:
            raise Unsupported

    def _reduction(self, name: str, out: Tensor, source: Tensor, dims: Any, *indices: Tensor) -> None:
        if name in ("any", "all") and (source.dtype != torch.bool or dims == []):
            raise Unsupported
        kept = self._fold(_REDUCTIONS[name], source, dims, out)
        if name == "mean":
            self._map(out, "div", out, source.numel() // out.numel())
        if indices:
            self._first_match(indices[0], source, kept, dims)

    def _first_match(self, out: Tensor, source: Tensor, wanted: Tensor, dim: int | None) -> None:
        if dim is None or not source.ndim:
            raise Unsupported
        count = source.shape[dim]
        places = torch.arange(count).view([-1] + [1] * (source.ndim - 1 - dim % source.ndim))
        found = self._new("max", self._new("eq", source, wanted), self._new("ne", source, source))
        self._fold(
            "min",
            self._map(self._scratch(source.shape, torch.int64), "where", found, places, count),
            dim,
            out,
        )

    def _indexed(self, operation: str, out: Tensor, values: Tensor, dim: int, index: Tensor) -> None:
        if (
            out.dtype != torch.float32
            or index.dtype != torch.int64
            or not index.ndim == out.ndim == values.ndim > 0
        ):
            raise Unsupported
        table = values if operation == "gather" else out
        window = tuple(map(slice, index.shape))
        tensors = [(t.narrow(dim, 0, 1) if t is table else t)[window] for t in (out, values)]
        instruction = looped(operation, out.dtype, index.shape, *tensors, index)
        self._instructions.append(instruction._replace(limit=table.shape[dim], step=4 * table.stride(dim)))

    def _product(self, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
        depth, operation = left.shape[-1], "matmul"
        halves = self._bfloat16 and min(*out.shape[-2:], depth) >= _LEAST_SIDE_TO_HALVE and depth % 2 == 0
        if out.dtype != torch.float32 or not 0 < out.numel() * depth <= _MOST_MULTIPLICATIONS:
            raise Unsupported
        if halves:
            left, right, operation = self._paired(left, -1), self._paired(right, -2), "matmul_of_pairs"
        if right.stride(-1) != 1 and left.shape[-2] < _ROWS_WORTH_TRANSPOSING <= 2 * right.shape[-1]:
            right = self._dense_if_used_again(right)
        self._instructions.append(product(operation, out, left, right, bias))

    def _dense_if_used_again(self, matrix: Tensor) -> Tensor:
        """A recurrent core's weights are so transposed once, and not at each step."""
        key = (matrix.data_ptr(), matrix.shape, matrix.stride())
        if key not in self._dense:
            self._dense[key] = None
            return matrix
        if (dense := self._dense[key]) is None:
            dense = self._dense[key] = self._new("copy", matrix)
        return dense

    def _paired(self, matrix: Tensor, dim: int) -> Tensor:
        if matrix.stride(-1) != 1 and matrix.stride(-2) == 1:  # keep its layout, so that rows stay dense
            return self._paired(matrix.mT, -3 - dim).mT
        return self._new("pair", *matrix.chunk(2, dim))

    aten_mm = aten_bmm = _product

    def aten_addmm(
        self, out: Tensor, bias: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float
    ) -> None:
        if beta != 1 or alpha != 1 or out is bias:
            raise Unsupported
        self._product(out, left, right, bias)

    aten_baddbmm = aten_addmm

    def aten_clone(self, out: Tensor, source: Tensor, *_: Any) -> None:
        self._map(out, "copy", source, dtype=source.dtype)

    aten_to_copy = aten_clone

    def aten_copy(self, out: Tensor, _: Tensor, source: Tensor, *__: Any) -> None:
        self.aten_clone(out, source)

    def aten_fill(self, out: Tensor, _: Tensor, value: Value = 0) -> None:
        self._map(out, "copy", value, dtype=value.dtype if isinstance(value, Tensor) else None)

    aten_zero = aten_fill

    def aten_cat(self, out: Tensor, parts: Sequence[Tensor], dim: int) -> None:
        parts = [part for part in parts if part.numel()]
        for part, place in zip(
            parts, out.split([p.shape[dim] for p in parts], dim) if parts else (), strict=True
        ):
            self.aten_clone(place, part)

    def aten_stack(self, out: Tensor, parts: Sequence[Tensor], dim: int) -> None:
        for part, place in zip(parts, out.unbind(dim), strict=True):
            self.aten_clone(place, part)

    def aten_select_backward(self, out: Tensor, gradient: Tensor, _: Any, dim: int, index: int) -> None:
        self.aten_clone(self._map(out, "copy", 0).select(dim, index), gradient)

    def aten_slice_backward(self, out: Tensor, gradient: Tensor, _: Any, *cut: int) -> None:
        self.aten_clone(torch.ops.aten.slice(self._map(out, "copy", 0), *cut), gradient)

    def aten_gather(self, out: Tensor, source: Tensor, dim: int, index: Tensor, _: bool) -> None:
        self._indexed("gather", out, source, dim, index)

    def aten_scatter(
        self,
        out: Tensor,
        base: Tensor,
        dim: int,
        index: Tensor,
        values: Value,
        *reduce: str,
        how: str = "scatter",
    ) -> None:
        if reduce:
            raise Unsupported
        values = values if isinstance(values, Tensor) else constant_of(values, out.dtype).expand(index.shape)
        self._indexed(how, self._map(out, "copy", base), values, dim, index)

    aten_scatter_add = functools.partialmethod(aten_scatter, how="scatter_add")

    def aten_argmax(self, out: Tensor, source: Tensor, dim: int | None, _: bool) -> None:
        self._first_match(out, source, self._fold("max", source, dim), dim)

    def aten_add(self, out: Tensor, a: Value, b: Value, alpha: float, operation: str = "add") -> None:
        if alpha != 1:
            b = self._map(self._scratch(out.shape, out.dtype), "mul", b, alpha)
        self._map(out, operation, a, b)

    aten_sub = functools.partialmethod(aten_add, operation="sub")

    def aten_rsub(self, out: Tensor, a: Value, b: Value, alpha: float) -> None:
        self.aten_add(out, b, a, alpha, "sub")

    def aten_addcmul(
        self, out: Tensor, base: Tensor, a: Tensor, b: Tensor, value: float, how: str = "mul"
    ) -> None:
        self.aten_add(out, base, self._map(self._scratch(out.shape, out.dtype), how, a, b), value)

    aten_addcdiv = functools.partialmethod(aten_addcmul, how="div")

    def aten_neg(self, out: Tensor, x: Tensor) -> None:
        self._map(out, "mul", x, -1)

    def aten_reciprocal(self, out: Tensor, x: Tensor) -> None:
        self._map(out, "div", 1, x)

    def aten_rsqrt(self, out: Tensor, x: Tensor) -> None:
        self._map(out, "div", 1, self._map(out, "sqrt", x))

    def aten_pow(self, out: Tensor, x: Value, power: Value) -> None:
        if isinstance(power, Tensor) or power not in (0.5, 1, 2):
            self._map(out, "pow", x, power)
        elif power == 2:
            self._map(out, "mul", x, x)
        else:
            self._map(out, "copy" if power == 1 else "sqrt", x)

    def aten_relu(self, out: Tensor, x: Tensor) -> None:
        self._map(out, "relu", x)

    def aten_threshold_backward(self, out: Tensor, gradient: Tensor, y: Tensor, threshold: float) -> None:
        self._map(out, "relu_slope", gradient, self._new("sub", y, threshold) if threshold else y)

    def aten_clamp(self, out: Tensor, x: Tensor, low: Value | None, high: Value | None) -> None:
        if high is out:
            raise Unsupported
        x = x if low is None else self._map(out, "max", x, low)
        if high is not None:
            self._map(out, "min", x, high)

    def aten_masked_fill(self, out: Tensor, x: Tensor, mask: Tensor, value: Value) -> None:
        self._map(out, "where", mask, value, x)

    def aten_logical_and(self, out: Tensor, a: Tensor, b: Value, operation: str = "min") -> None:
        if not (isinstance(b, Tensor) and a.dtype == b.dtype == torch.bool):
            raise Unsupported
        self._map(out, operation, a, b)

    aten_bitwise_and = aten_logical_and
    aten_bitwise_or = aten_logical_or = functools.partialmethod(aten_logical_and, operation="max")

    def aten_logical_not(self, out: Tensor, x: Tensor) -> None:
        self.aten_logical_and(out, x, torch.tensor(False), "eq")

    aten_bitwise_not = aten_logical_not

    def aten_isnan(self, out: Tensor, x: Tensor) -> None:
        self._map(out, "ne", x, x, dtype=x.dtype)

    def aten_sigmoid_backward(self, out: Tensor, gradient: Tensor, y: Tensor) -> None:
        self._map(out, "mul", self._map(out, "mul", self._map(out, "sub", 1, y), y), gradient)

    def aten_softplus(self, out: Tensor, x: Tensor, beta: float, threshold: float) -> None:
        scaled = self._new("mul", x, beta)
        smooth = self._new("div", self._new("log1p", self._new("exp", scaled)), beta)
        self._map(out, "where", self._new("lt", threshold, scaled), x, smooth)

    def aten_softplus_backward(
        self, out: Tensor, gradient: Tensor, x: Tensor, beta: float, threshold: float
    ) -> None:
        scaled = self._new("mul", x, beta)
        slope = self._new("where", self._new("lt", threshold, scaled), 1, self._new("sigmoid", scaled))
        self._map(out, "mul", gradient, slope)

    def aten_log_softmax(self, out: Tensor, x: Tensor, dim: int, _: bool) -> None:
        self._map(out, "sub", x, self._fold("max", x, dim))
        self._map(out, "sub", out, self._new("log", self._fold("add", self._new("exp", out), dim)))

    def aten_log_softmax_backward_data(
        self, out: Tensor, gradient: Tensor, y: Tensor, dim: int, _: Any
    ) -> None:
        self._map(
            out, "sub", gradient, self._new("mul", self._new("exp", y), self._fold("add", gradient, dim))
        )

    def aten_mse_loss(self, out: Tensor, x: Tensor, target: Tensor, reduction: int) -> None:
        error = self._new("sub", x, target)
        if reduction:
            self._reduction("mean" if reduction == 1 else "sum", out, self._new("mul", error, error), None)
        else:
            self._map(out, "mul", error, error)

    def aten_mse_loss_backward(
        self, out: Tensor, gradient: Tensor, x: Tensor, target: Tensor, reduction: int
    ) -> None:
        error = self._new("mul", self._new("sub", x, target), 2 / (x.numel() if reduction == 1 else 1))
        self._map(out, "mul", error, gradient)

    def aten_smooth_l1_loss(
        self, out: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
    ) -> None:
        if reduction or not beta:
            raise Unsupported
        size = self._new("abs", self._new("sub", x, target))
        near = self._new("min", size, beta)
        self._map(
            out,
            "mul",
            self._new("div", near, beta),
            self._new("lerp", size, self._new("sub", size, near), 0.5),
        )

    def aten_smooth_l1_loss_backward(
        self, out: Tensor, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
    ) -> None:
        if reduction or not beta:
            raise Unsupported
        self.aten_clamp(out, self._new("div", self._new("sub", x, target), beta), -1, 1)
        self._map(out, "mul", out, gradient)

    def aten_sgn(self, out: Tensor, x: Tensor) -> None:
        self._map(out, "sub", self._new("lt", 0, x), self._new("lt", x, 0))

    def aten_native_layer_norm(
        self, out: Tensor, mean: Tensor, scale: Tensor, x: Tensor, shape: Sequence[int], *rest: Any
    ) -> None:
        weight, bias, epsilon = rest
        if len(shape) > 1 or weight is not None or bias is not None:
            raise Unsupported
        self._instructions.append(by_rows("standardize", out, x, mean, self._map(scale, "copy", epsilon)))

    def aten_native_layer_norm_backward(self, out: Tensor, gradient: Tensor, *rest: Any) -> None:
        x, shape, mean, scale, weight, bias, _ = rest[-7:]
        if len(shape) > 1 or weight is not None or bias is not None:
            raise Unsupported
        self.aten_cat(moments := self._scratch((*mean.shape[:-1], 2), out.dtype), [mean, scale], -1)
        self._instructions.append(by_rows("standardize_slope", out, gradient, x, moments))

    def aten_linalg_vector_norm(self, out: Tensor, x: Tensor, order: float, dims: Any, *_: Any) -> None:
        if order != 2:
            raise Unsupported
        self._fold("add", self._new("mul", x, x), dims, out)
        self._map(out, "sqrt", out)
