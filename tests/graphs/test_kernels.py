"""The C++ kernels against torch, one operation at a time and in random chains."""

import functools
import math
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from toolkit.graphs.native import NoKernels, Program, library, lowering
from toolkit.graphs.tracing import trace


def with_gradients(function):
    def both(x, y):
        x, y = (own.detach().requires_grad_() for own in (x, y))
        with torch.enable_grad():
            result = function(x, y)
            weights = torch.tensor(np.arange(result.numel(), dtype=np.float32) % 5 - 1.5).view(result.shape)
            gradients = torch.autograd.grad(result, [x, y], weights, allow_unused=True)
        return [result.detach(), *(gradient for gradient in gradients if gradient is not None)]

    return both


def places(x):
    return (x.detach().abs() * 100).long().clamp(max=x.shape[-1] - 1)


SMOOTH = {
    "arithmetic": lambda x, y: (x + y) * (2 - x) / (y * y + 1) - torch.add(x, y, alpha=3) - (-y),
    "broadcast": lambda x, y: x * y[:1] + y[..., :1] - x.sum(0) + x.mean(-1, keepdim=True) * y.sum(),
    "curves": lambda x, y: x.tanh() + y.sigmoid() + x.exp() + y.expm1() + x.relu(),
    "logarithms": lambda x, y: (x.square() + 1).log() + y.square().log1p() + (x * x + 1).rsqrt(),
    "powers": lambda x, y: (x * x + 1).pow(1.5) + (y * y + 1).sqrt() + (y * y + 1).reciprocal(),
    "bounds": lambda x, y: x.clamp(-0.5, 0.3) + y.clamp(min=0.1) + torch.minimum(x, y) + x.maximum(y * 2),
    "choices": lambda x, y: torch.where((x > y) & ~(y <= 0) | (x >= 1), x, y).masked_fill(x < -1, 7),
    "softplus": lambda x, y: functional.softplus(x * 20) + functional.softplus(y, 2, 1),
    "softmax": lambda x, y: x.log_softmax(-1) + y.log_softmax(0),
    "errors": lambda x, y: sum(
        functional.mse_loss(x, y.detach(), reduction=r) for r in ("mean", "sum", "none")
    ),
    "huber": lambda x, y: functional.smooth_l1_loss(x, y.detach(), reduction="none", beta=0.7) + y.abs(),
    "whole rows of layer norm": lambda x, y: functional.layer_norm(
        torch.cat([x, y] * 8, -1), [16 * x.shape[-1]], eps=0.1
    ),
    "extremes": lambda x, y: x.min(0).values + y.max(-1, keepdim=True).values + x.amax((0, -1), keepdim=True),
    "joins": lambda x, y: torch.stack([torch.cat([x, y[:0], y]), torch.cat([y, x])], -1)[1::2, ..., 0],
    "gather": lambda x, y: x.gather(-1, places(y)) + x.gather(-1, places(y)[..., :1]),
    "products": lambda x, y: x @ y.mT @ x + (x.mT @ y).sum(-1).unsqueeze(-2),
    "linear": lambda x, y: functional.linear(x, y.flatten(0, -2), y.flatten(0, -2)[:, 0].contiguous()),
}
OTHERS = {
    "types": lambda x, y: [
        (x * 3).long() * 2 - 1,
        x.bool(),
        x.int() * 0.5,
        x.double() / 3,
        (x > 0) + (y > 0),
        (x > 0).sum(0),
    ],
    "bytes": lambda x, y: [x.abs().byte() / 255, x.abs().byte() - 1, x.long() > 0.5, (x > 0).float().mean()],
    "truths": lambda x, y: [(x > 1).any(), (x > -1).all(-1), x.isnan(), x != y, x.long() == y.long()],
    "argmax": lambda x, y: [x.argmax(-1), x.long().float().argmax(0, keepdim=True)],
    "in place": lambda x, y: [x.lerp_(y, 0.3).mul_(2).addcmul_(y, y, value=2).addcdiv_(y, y.abs() + 1)],
    "into views": lambda x, y: [x[0].zero_(), y[..., 0].fill_(3), x[-1].copy_(y[0]), x * y],
    "for each": lambda x, y: torch._foreach_lerp_([x], [y], 0.25) and [x],
    "literals": lambda x, y: [x + torch.arange(x.shape[-1]), torch.tensor([1.0, 2.0]).mul_(y.sum()), x[0]],
    "norms": lambda x, y: [torch.linalg.vector_norm(x), torch.linalg.vector_norm(y, dim=0)],
    "a changed weight": lambda x, y: [x @ y.mT, x @ y.mul_(2).mT],
}
NATIVE = {name: with_gradients(function) for name, function in SMOOTH.items()} | OTHERS
MIXED = {
    "layer norm": with_gradients(
        lambda x, y: (
            functional.layer_norm(x.tanh(), x.shape[-1:], torch.ones(x.shape[-1]), eps=0.1)[..., ::2]
            * y.sum()
        )
    ),
    "sorted": lambda x, y: [(x * 2).sort(0).values[0] + 1, (y + 1).cumsum_(-1) * 2, x.short() + 1],
    "rounded": lambda x, y: [x.div(0.3, rounding_mode="floor"), (x.bfloat16() * 2).float() + y],
    "indexed": with_gradients(lambda x, y: (x * 2)[..., places(y).flatten()[:3]] + 1),
}
SHAPES = [(1, 1), (5, 3), (2, 16), (37, 64), (3, 1100), (300, 2), (3, 5, 33), (2, 3, 2, 3, 4)]


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


def assert_like_torch(function, make_inputs, **tolerance):
    """On other inputs than it was built with, twice, and with the first results read last."""
    traced = trace(function, make_inputs())
    example = traced.inputs(make_inputs())
    compiled, pairs = Program(traced.graph, example), []
    for inputs in (make_inputs(), make_inputs()):
        ours, theirs = copies(inputs), copies(inputs)
        pairs.append(([*compiled(*traced.inputs(ours)), *ours], [*function(*theirs), *theirs]))
    for actual, expected in pairs:
        for got, wanted in zip(actual, expected, strict=True):
            scale = float(wanted.double().nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
            close = {"atol": 2e-5 * (1 + scale), "rtol": 0} if wanted.is_floating_point() else {}
            torch.testing.assert_close(got, wanted, equal_nan=True, **close | tolerance)
    return {step for step in compiled.outline if step.startswith("aten.")}


def random_pair(shape):
    return [torch.randn(shape), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])]


@pytest.mark.parametrize("name", NATIVE | MIXED)
def test_each_operation_equals_torchs_in_every_layout(name):
    torch.manual_seed(0)
    for shape in SHAPES:
        left_to_torch = assert_like_torch((NATIVE | MIXED)[name], functools.partial(random_pair, shape))
        if shape == (37, 64):
            assert bool(left_to_torch) == (name in MIXED), left_to_torch


@given(
    st.lists(
        st.sampled_from(["arithmetic", "bounds", "choices", "softmax", "gather"]), min_size=2, max_size=5
    )
)
@settings(max_examples=10)
def test_memory_is_reused_only_after_its_last_reader(names):
    def chain(x, y):
        kept = [x, y]
        for name in names:
            kept.append(SMOOTH[name](kept[-1], kept[-2] if name != "gather" else y).tanh())
        return sum(kept)

    torch.manual_seed(0)
    assert_like_torch(with_gradients(chain), lambda: [torch.randn(6, 16), torch.randn(6, 16)])


@given(*[st.sampled_from([1, 2, 5, 16, 17, 33, 70, 300])] * 3, *[st.booleans()] * 3)
@settings(max_examples=60)
def test_products_of_any_size_and_order(rows, columns, depth, flips_left, flips_right, whole_bias):
    def make_inputs():
        left = torch.randn(depth, rows).T if flips_left else torch.randn(rows, depth)
        right = torch.randn(columns, depth).T if flips_right else torch.randn(depth, columns)
        return [torch.randn(rows if whole_bias else 1, columns), left, right]

    torch.manual_seed(0)
    assert_like_torch(lambda *three: [torch.addmm(*three)], make_inputs)


@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("sizes", [(96, 128, 96), (101, 600, 130)])
def test_bfloat16_rounds_the_inputs_of_wide_products_and_nothing_else(sizes, flips):
    def matrix(rows, columns, is_flipped):
        values = torch.randn(2, columns, rows).mT if is_flipped else torch.randn(2, rows, columns)
        return (values.relu().view(torch.int32) | 1).view(torch.float32)  # so that none is a tie

    torch.manual_seed(0)
    inputs = [torch.randn(sizes[2]), matrix(*sizes[:2], flips[0]), matrix(*sizes[1:], flips[1])]
    traced = trace(lambda bias, a, b: [torch.baddbmm(bias, a, b), a[:, :5] @ b], inputs)
    wide, narrow = Program(traced.graph, inputs, bfloat16=True)(*inputs)
    bias, left, right = inputs
    torch.testing.assert_close(
        wide, bias + left.bfloat16().float() @ right.bfloat16().float(), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(narrow, left[:, :5] @ right, atol=1e-3, rtol=0)


def test_curves_are_right_to_a_few_last_bits_and_keep_nan_and_infinity():
    edges = torch.tensor([math.nan, math.inf, -math.inf, 0, 1e-30, 88.7, 88.8, 200, -200, 1e30, -1e30])
    small = torch.logspace(-8, 0, 500)
    values = torch.cat([edges, torch.linspace(-80, 80, 5000), small, -small])

    def curves(x):
        return [x.exp(), x.tanh(), x.sigmoid(), x.relu(), x.clamp(-1, 1), x.amax(), x.abs(), x.argmax(0)]

    assert not assert_like_torch(curves, lambda: [values.clone()], atol=0, rtol=6e-7)


def test_large_operations_are_left_to_torch(monkeypatch):
    monkeypatch.setattr(lowering, "_MOST_MULTIPLICATIONS", 100)
    make_inputs = functools.partial(random_pair, (8, 16))
    assert assert_like_torch(NATIVE["linear"], make_inputs) == {"aten.addmm.default", "aten.mm.default"}


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_outside_its_tensor_raises(index):
    example = [torch.ones(2, 3), torch.zeros(2, 1, dtype=torch.long)]
    compiled = Program(trace(lambda x, i: [x.gather(1, i)], example).graph, example)
    with pytest.raises(IndexError, match="outside its tensor"):
        compiled(example[0], example[1] + index)


@pytest.mark.parametrize("processor", ["x86-64", "sandybridge", "haswell", "skylake-avx512", "cooperlake"])
def test_the_source_compiles_for_each_width_of_vector_whatever_this_machine_has(processor):
    if library._TUNING != "-march=native":
        pytest.skip("this compiler is for other processors")
    flags = [*library._FLAGS, f"-march={processor}", "-fsyntax-only", library._SOURCES / "run.cpp"]
    done = subprocess.run([*library._compiler(""), *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["x86-64", "haswell"])
def test_narrower_vectors_give_the_same_results(processor, monkeypatch):
    if library._TUNING != "-march=native" or not torch.cpu._is_avx2_supported():
        pytest.skip("this processor cannot run them")
    monkeypatch.setattr(library, "_FLAGS", [*library._FLAGS, f"-march={processor}"])
    for name in NATIVE:
        test_each_operation_equals_torchs_in_every_layout(name)
    test_bfloat16_rounds_the_inputs_of_wide_products_and_nothing_else((96, 128, 96), (False, True))


@pytest.mark.slow
def test_the_library_is_compiled_once_and_again_if_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda *given, **options: calls.append(0) or run(*given, **options)
    )
    monkeypatch.setattr(library.ctypes, "CDLL", mock.Mock())  # a loaded one must not be written to
    library.load_kernels()
    library.load_kernels()
    assert len(calls) == 1
    [file] = tmp_path.rglob("*.so")
    whole = file.read_bytes()
    file.write_bytes(whole[:1000])
    library.load_kernels()
    assert file.read_bytes() == whole


@pytest.mark.parametrize("command", ["g++ -pthread", ""])
def test_cxx_is_a_command_line_or_empty(command, monkeypatch):
    monkeypatch.setenv("CXX", command)
    assert callable(library.load_kernels())


def test_a_finished_library_needs_no_compiler_and_no_writing(monkeypatch):
    library.load_kernels()
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(library.os, "utime", mock.Mock(side_effect=PermissionError))
    assert callable(library.load_kernels())


def test_a_squared_error_of_integers_is_not_truncated():
    inputs = [torch.tensor([1, 2]), torch.tensor([0.5, 2.5])]
    traced = trace(lambda *both: [functional.mse_loss(*both)], inputs)
    assert Program(traced.graph, inputs)(*inputs)[0] == 0.25


def test_a_compiler_that_fails_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(NoKernels, match="compiling with false failed"):
        library.load_kernels()
