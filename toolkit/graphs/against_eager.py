"""Comparing what a graph gives with what the function itself gives."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

_TOLERANCE = 1e-3  # of an output, or of how far a tensor moved
_TIMES_THE_NOISE = 4
_PRODUCTS = re.compile(r"(add|badd)?b?mm")
_SUMS = re.compile(
    r"add_?|r?sub_?|sum|mean|var.*|.*convolution.*|.*norm.*|.*softmax.*|(tanh|sigmoid)_backward"
)
_BFLOAT16_NOISE, _LEAST_NOISE = 2**-8, 2**-20
Results = Sequence[Tensor]


def differs(
    expected: Results, actual: Results, before: Results, noise: Iterable[tuple[Results, Results]] = ()
) -> bool:
    """Both hold some outputs, and then the tensors whose values were `before`.

    Each is judged by its own scale. What is mostly rounding, such as the gradient of a bias in front of a
    batch norm, has no scale. So a gap also passes if it is like that within a pair of `noise`: two results
    that differ by rounding alone.
    """
    if [(own.shape, own.dtype) for own in expected] != [(own.shape, own.dtype) for own in actual]:
        return True
    starts: list[Tensor | None] = [*[None] * (len(expected) - len(before)), *before]
    # The first output may be a row of unlike figures, so each number there stands alone.
    is_row = [index == 0 and start is None and expected[0].ndim == 1 for index, start in enumerate(starts)]
    excess = {}
    for index, (wanted, got, start) in enumerate(zip(expected, actual, starts, strict=True)):
        if not torch.equal(wanted, got):
            excess[index] = _gap(wanted, got, is_row[index]) - _allowed(wanted, start, is_row[index])
    pairs = iter(noise)
    while excess := {index: own for index, own in excess.items() if (own > 0).any()}:
        if (pair := next(pairs, None)) is None:
            return True
        for index, own in excess.items():
            spread = _gap(pair[0][index], pair[1][index], is_row[index]).nan_to_num(posinf=0)
            excess[index] = own.where(own > _TIMES_THE_NOISE * spread, 0)
    return False


def _gap(wanted: Tensor, got: Tensor, is_row: bool) -> Tensor:
    """Infinite where only one side is NaN."""
    is_same = (wanted == got) | (wanted.isnan() & got.isnan())
    gaps = (wanted.double() - got.double()).abs().nan_to_num(torch.inf, torch.inf)
    return _size(gaps.masked_fill(is_same, 0), is_row)


def _allowed(wanted: Tensor, start: Tensor | None, is_row: bool) -> Tensor | float:
    if not wanted.is_floating_point():
        return 0
    values = wanted.double().nan_to_num(0, 0, 0)
    moved = values if start is None else values - start.double().nan_to_num(0, 0, 0)
    limits = torch.finfo(wanted.dtype)
    # The kernels take a number under `tiny` for zero.
    return _size(_TOLERANCE * moved.abs() + limits.eps * values.abs() + limits.tiny, is_row)


def _size(values: Tensor, is_row: bool) -> Tensor:
    return values if is_row else torch.linalg.vector_norm(values)


class Rounding(fx.Interpreter):
    """Runs a graph with the inputs of its sums and products moved by about their rounding.

    Two with the same `seed` and opposite `sign` move them opposite ways, so a near tie falls apart.
    """

    def __init__(self, graph: fx.GraphModule, seed: int, sign: int, bfloat16: bool) -> None:
        super().__init__(graph)
        self._seed, self._sign, self._bfloat16 = seed, sign, bfloat16
        self._generators: dict[torch.device, torch.Generator] = {}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(getattr(target, "overloadpacket", None), "__name__", "")
        is_product = bool(_PRODUCTS.fullmatch(name))
        if is_product or _SUMS.fullmatch(name):
            least = _BFLOAT16_NOISE if is_product and self._bfloat16 else _LEAST_NOISE
            # An operation may write to its first argument, and a batch norm to its statistics.
            kept = 1 if name.endswith("_") else 0
            last = 1 if "batch_norm" in name else len(args)
            moved = map_aggregate(args[kept:last], lambda value: self._moved(value, least))
            args = (*args[:kept], *moved, *args[last:])
        return target(*args, **kwargs)

    def _moved(self, value: Any, least: float) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()) or 0 in value.stride():
            return value
        if value.device not in self._generators:  # its own, so that torch's is left alone
            self._generators[value.device] = torch.Generator(value.device).manual_seed(self._seed)
        noise = value.new_empty(value.shape, dtype=torch.float32)
        noise.uniform_(-1, 1, generator=self._generators[value.device])
        noise *= self._sign * max(least, torch.finfo(value.dtype).eps)
        return value.new_empty_strided(value.shape, value.stride()).copy_(value + value * noise)
