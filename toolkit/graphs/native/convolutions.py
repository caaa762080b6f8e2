"""Convolutions as matrix products, whose left matrix is read from the images through two tables of offsets.

They take unpadded 2D convolutions whose results have their channels last, as the built-in encoder's do.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.graphs.native.emitting import Emitter
from toolkit.graphs.native.instructions import Instruction, Operand, Unsupported
from toolkit.graphs.recording import memory_of, tensors_in
from toolkit.graphs.stages import written_by

aten = torch.ops.aten


class _Pixels(NamedTuple):
    """`tensor` holds `source`, which is bytes, over `divisor`."""

    tensor: Tensor
    source: Tensor
    divisor: float = 1
    floats: Tensor | None = None  # the same values, laid out as `source` is


class _Stretch(NamedTuple):
    """Places along one axis of an input, which the same taps of a filter reach."""

    places: slice
    length: int
    taps: slice
    first_output: int  # that the first place gets through the last of the taps


class Convolutions(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self._pixels: dict[int, _Pixels] = {}

    def follow_pixels(self, operation: Any, arguments: dict[str, Any], result: Any) -> None:
        """Call for each operation. A convolution takes any layout, so bytes can reach it in one pass."""
        given = arguments.get("self")
        known = self._known_pixels(given) if isinstance(given, Tensor) else None
        written = set(map(memory_of, tensors_in(written_by(operation, (), arguments))))
        for memory, own in list(self._pixels.items()):
            if written & {memory, memory_of(own.source)}:
                del self._pixels[memory]
        if operation in (aten.clone.default, aten._to_copy.default) and isinstance(given, Tensor):
            if known is None and given.dtype == torch.uint8 and given.ndim == 4:
                known = _Pixels(given, given)
            if known and known.divisor == 1 and result.dtype in (torch.uint8, torch.float32):
                self._pixels[memory_of(result)] = _Pixels(result, known.source)
        elif known and operation is aten.div_.Tensor and isinstance(arguments["other"], int | float):
            self._pixels[memory_of(result)] = _Pixels(
                result, known.source, known.divisor * arguments["other"]
            )

    def aten_convolution(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any
    ) -> None:
        stride = _require_plain(out, *how)
        windows, order = _windows(self._in_one_pass(x), weight, stride)
        filters = self._dense_copy(weight.permute(*order, 0)).flatten(0, 2)
        self._product_of_windows(_by_pixel(out), windows, filters, bias)

    def convolution_backward(
        self,
        results: Sequence[Tensor | None],
        gradient: Tensor,
        x: Tensor,
        weight: Tensor,
        _: Any,
        *rest: Any,
    ) -> None:
        *how, wanted = rest
        if x.ndim == 4 and _has_channels_last(x) and not _has_channels_last(gradient):
            gradient = self._dense_copy(gradient.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        stride = _require_plain(gradient, *how)
        for_x, for_weight, for_bias = (
            own if is_so else None for own, is_so in zip(results, wanted, strict=True)
        )
        if for_x is not None:
            self._gradient_of_input(for_x, gradient, weight, stride)
        if for_weight is not None:
            windows, order = _windows(self._in_one_pass(x), weight, stride)
            by_tap = for_weight.permute(*order, 0)
            sums = self._scratch(by_tap.shape, torch.float32)
            self._product_of_windows(
                sums.flatten(0, 2), windows.permute(3, 4, 5, 0, 1, 2), _by_pixel(gradient)
            )
            self._map(by_tap, "copy", sums)
        if for_bias is not None:
            self._fold("add", _by_pixel(gradient), 0, for_bias)

    def _gradient_of_input(
        self, out: Tensor, gradient: Tensor, weight: Tensor, stride: Sequence[int]
    ) -> None:
        """One product for each block of places that the same taps reach, so that nothing is padded."""
        axes = zip(out.shape[2:], gradient.shape[2:], weight.shape[2:], stride, strict=True)
        for down, across in itertools.product(*(_stretches(*axis) for axis in axes)):
            block = out[:, :, down.places, across.places].permute(0, 2, 3, 1)
            taps = weight[:, :, down.taps, across.taps].permute(2, 3, 0, 1)
            if not taps.numel():
                self._map(block, "copy", 0)
                continue
            filters = self._scratch(taps.shape, torch.float32)
            for row, column in itertools.product(
                *map(range, taps.shape[:2])
            ):  # a later tap has an earlier output
                self._map(filters[row, column], "copy", taps[-1 - row, -1 - column])
            reached = gradient[:, :, down.first_output :, across.first_output :]
            windows = reached.unfold(2, taps.shape[0], 1).unfold(3, taps.shape[1], 1)
            sums = self._scratch(block.shape, torch.float32)
            windows = windows[:, :, : down.length, : across.length].permute(0, 2, 3, 4, 5, 1)
            self._product_of_windows(sums.flatten(0, 2), windows, filters.flatten(0, 2))
            self._map(block, "copy", sums)

    def _product_of_windows(
        self, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None
    ) -> None:
        """The first three dimensions of `left` are its rows, and the other three its depth."""
        operands = [
            Operand.of(out, (0, *out.stride(), 0)),
            Operand.of(left, (0, 0, 0, 0)),
            Operand.of(right, (0, 0, right.stride(1), right.stride(0))),
            Operand.of(_offsets(left.shape[:3], left.stride()[:3]), (0, 1, 0, 0)),
            Operand.of(_offsets(left.shape[3:], left.stride()[3:]), (0, 0, 0, 1)),
        ]
        if bias is not None:
            operands.append(Operand.of(bias, (0, 0, bias.stride(0), 0)))
        sizes = (1, *out.shape, math.prod(left.shape[3:]))
        self._instructions.append(Instruction("matmul_of_windows", torch.float32, sizes, tuple(operands)))

    def _dense_copy(self, tensor: Tensor) -> Tensor:
        return self._map(self._scratch(tensor.shape, tensor.dtype), "copy", tensor)

    def _known_pixels(self, tensor: Tensor) -> _Pixels | None:
        known = self._pixels.get(memory_of(tensor))
        return known if known and tensor.is_set_to(known.tensor) else None

    def _in_one_pass(self, x: Tensor) -> Tensor:
        if (known := self._known_pixels(x)) is None:
            return x
        if (floats := known.floats) is None:
            floats = torch.empty_like(known.source, dtype=torch.float32)
            self.scratch.append(self._map(floats, "div", known.source, known.divisor))
            self._pixels[memory_of(x)] = known._replace(floats=floats)
        return floats


def _require_plain(
    result: Tensor, stride: Any, padding: Any, dilation: Any, is_transposed: bool, _: Any, groups: int
) -> Sequence[int]:
    is_plain = not (any(padding) or is_transposed) and set(dilation) == {1} and groups == 1
    has_layout = result.ndim == 4 and _has_channels_last(result)
    if not (
        is_plain and has_layout and len(stride) == 2 and result.dtype == torch.float32 and result.numel()
    ):
        raise Unsupported
    return stride


def _has_channels_last(images: Tensor) -> bool:
    return images.is_contiguous(memory_format=torch.channels_last)


def _by_pixel(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).view(-1, images.shape[1])


def _windows(x: Tensor, weight: Tensor, stride: Sequence[int]) -> tuple[Tensor, list[int]]:
    """A view by image, row, column and tap. The taps' dimensions are the weight's, in the order of memory."""
    windows = x.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
    order = sorted((1, 2, 3), key=lambda dim: -x.stride()[dim])
    return windows.permute(0, 2, 3, *({1: 1, 2: 4, 3: 5}[dim] for dim in order)), order


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """In bytes, of each element of a float tensor in turn."""
    each = [torch.arange(size) * 4 * stride for size, stride in zip(shape, strides, strict=True)]
    return (each[0][:, None, None] + each[1][:, None] + each[2]).flatten().int()


def _stretches(size: int, outputs: int, taps: int, stride: int) -> list[_Stretch]:
    def reaching(place: int) -> list[int]:
        return [tap for tap in range(place % stride, taps, stride) if 0 <= place - tap < outputs * stride]

    found = []
    for phase in range(min(stride, size)):
        for own, group in itertools.groupby(range(phase, size, stride), reaching):
            places = list(group)
            first, last = (own[0], own[-1]) if own else (0, -1)
            reached = slice(first, last + 1, stride)
            where = slice(places[0], places[-1] + 1, stride)
            found.append(_Stretch(where, len(places), reached, (places[0] - last) // stride))
    return found
