"""What the kernels join, leave out and divide among threads, against torch and against one thread."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tests.graphs.test_kernels import NATIVE, assert_like_torch, copies, random_pair, with_gradients
from toolkit.graphs import allow_threads, pace
from toolkit.graphs.native import Program, table
from toolkit.graphs.tracing import trace


def program_of(function, inputs):
    return Program(trace(function, copies(inputs)).graph, inputs)


def convolved(stride):
    def function(x, weight):
        images = x.contiguous(memory_format=torch.channels_last)
        return functional.conv2d(images, weight, weight[:, 0, 0, 0] * 2, stride).tanh()

    return with_gradients(function)


@given(
    st.sampled_from([2, 5, 32]),
    st.sampled_from([2, 16, 35]),
    st.tuples(st.integers(1, 4), st.integers(2, 4)),  # torch's own gradient crashes on a strided 1 x 1 filter
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.integers(0, 9),
)
@settings(max_examples=40)
def test_convolutions_and_their_gradients(channels, filters, kernel, stride, margin):
    def make_inputs():
        x = torch.randn(3, channels, kernel[0] + margin, kernel[1] + 5)
        return [x, torch.randn(filters, channels, *kernel) * 0.1]

    torch.manual_seed(0)
    assert not assert_like_torch(convolved(stride), make_inputs)


@pytest.mark.parametrize("changes", ["nothing", "the bytes", "the floats"])
def test_bytes_reach_a_convolution_in_one_pass_unless_something_changes_them(changes):
    def function(images, weight):
        planes = images.contiguous(memory_format=torch.channels_last).float().div_(255)
        if changes != "nothing":
            (images if changes == "the bytes" else planes)[0].zero_()
        return [functional.conv2d(planes, weight).relu()]

    def make_inputs():
        return [torch.randint(256, (2, 4, 9, 16), dtype=torch.uint8), torch.randn(16, 4, 3, 3)]

    assert not assert_like_torch(function, make_inputs)
    if changes == "nothing":
        assert program_of(function, make_inputs()).outline == ["div", "copy", "matmul_of_windows with relu"]


def test_a_padded_convolution_is_left_to_torch():
    def function(x, weight):
        return [functional.conv2d(x.contiguous(memory_format=torch.channels_last), weight, padding=1)]

    left = assert_like_torch(function, lambda: [torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3)])
    assert left == {"aten.convolution.default"}


def layers(x, weight):
    hidden = (torch.bmm(x, weight) + weight[:, :1]).relu()
    return torch.bmm(torch.bmm(hidden, weight.mT).tanh(), weight[:, :, :3])


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (7, 20), (70, 64), (133, 300)])
def test_a_product_takes_in_its_bias_its_activation_and_the_slope_of_that(rows, width):
    def make_inputs():
        return [torch.randn(2, rows, width), torch.randn(2, width, width) / width]

    torch.manual_seed(0)
    assert not assert_like_torch(with_gradients(layers), make_inputs)
    outline = program_of(with_gradients(layers), make_inputs()).outline
    assert not {"relu", "relu_slope", "tanh_slope"} & set(outline), outline


@pytest.mark.parametrize("zeros", [0.1, 0.5, 1.0])
@pytest.mark.parametrize(("rows", "depth"), [(20, 64), (300, 70), (136, 600)])
def test_skipping_zeros_gives_the_dense_products_numbers(rows, depth, zeros):
    def products(x, weight, other):
        return [(x @ weight).relu() * 2, x.T @ other]

    torch.manual_seed(0)
    x, rest = torch.rand(rows, depth) - zeros, [torch.randn(depth, 128), torch.randn(rows, 64)]
    sparse = program_of(lambda x, *rest: products(x.relu(), *rest), [x, *rest])(x, *rest)
    torch.testing.assert_close(sparse, program_of(products, [x, *rest])(x.relu(), *rest), atol=0, rtol=0)
    torch.testing.assert_close(sparse, products(x.relu(), *rest), atol=1e-3, rtol=0)


def test_an_optimisers_step_and_a_soft_update_are_one_pass():
    def step(gradient, square, first, second, target):
        change = gradient / (square.lerp_(gradient.square(), 0.1).sqrt() + 1)
        first.sub_(change[:3001])
        second.sub_(change[3001:])
        return [target.lerp_(second, 0.5)]

    def make_inputs():
        return [torch.rand(size) for size in (9000, 9000, 3001, 5999, 5999)]

    assert_like_torch(step, make_inputs)
    assert program_of(step, make_inputs()).outline == ["chain of mul lerp sqrt add div sub sub lerp"]


STEPS = {
    "copy": lambda a, b: a.clone(),
    "scale": lambda a, b: a * 0.5,
    "sum": lambda a, b: a + b,
    "change": lambda a, b: a.mul_(0.5).add_(1),
    "overwrite": lambda a, b: a if a is b else a.copy_(b),
    "shift": lambda a, b: torch.cat([a[1:] + 1, b[:1]]),
    "join": lambda a, b: torch.cat([a, b])[len(a) // 2 :][: len(a)],
    "change a half": lambda a, b: (a[len(a) // 2 :].sub_(b[: len(a) // 2].clone()), a)[1],
    "less its first": lambda a, b: a - b[0],
    "product": lambda a, b: (a.view(-1, 64) @ b.view(-1, 64)[:64]).flatten() / 64,
    "relu": lambda a, b: a.relu(),
    "by torch": lambda a, b: a.flip(0),
}


@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), *[st.integers(1, 3)] * 2), min_size=2, max_size=9))
@settings(max_examples=250)
def test_no_rewrite_changes_what_a_step_reads(steps):
    def function(*inputs):
        values = list(inputs)
        for name, first, second in steps:
            values.append(STEPS[name](values[-first], values[-second]))
        return [values[-1] + values[-2]]

    torch.manual_seed(0)
    assert_like_torch(function, lambda: [torch.randn(4224) for _ in range(3)])


CASES = {name: (function, functools.partial(random_pair, (3, 50, 48))) for name, function in NATIVE.items()}
CASES["layers"] = (with_gradients(layers), lambda: [torch.randn(2, 133, 300), torch.randn(2, 300, 300)])
CASES["convolution"] = (convolved((2, 1)), lambda: [torch.randn(9, 4, 20, 20), torch.randn(35, 4, 4, 3)])


@pytest.mark.parametrize("name", CASES)
def test_any_number_of_threads_gives_the_same_bits(name, monkeypatch):
    function, make_inputs = CASES[name]
    monkeypatch.setattr(table, "_CYCLES_WORTH_A_THREAD", 10)
    traced = trace(function, inputs := make_inputs())
    program, results = Program(traced.graph, traced.inputs(inputs)), []
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(pace.Pace, "threads", threads)
        given = copies(inputs)
        results.append([*program(*traced.inputs(given)), *given])
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=0, rtol=0, equal_nan=True)


def test_the_pace_keeps_the_fastest_number_of_threads_and_follows_the_machine(monkeypatch):
    def most_used(seconds):
        used = []
        for _ in range(3_000):
            used.append(own.threads)
            own.note(-seconds[own.threads])
        return max(set(used), key=used.count)

    monkeypatch.setattr(pace.time, "perf_counter", lambda: 0)
    before = allow_threads(6)
    try:
        own = pace.Pace(useful=100)
        assert most_used({1: 0.01, 2: 0.006, 4: 0.004, 6: 0.0039}) == 4
        assert most_used({1: 0.01, 2: 0.03, 4: 0.05, 6: 0.05}) == 1
    finally:
        allow_threads(before)
