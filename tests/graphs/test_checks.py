"""The comparison with eager: what it catches, what it lets pass, and that it changes nothing."""

import math

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from tests.graphs.fitting import Fit, assert_like_eager, squared_error
from tests.helpers import small_config
from toolkit.envs import EnvSource
from toolkit.graphs import Mode, Opaque, compiled, graph
from toolkit.graphs.against_eager import differs
from toolkit.graphs.gpu import GpuOptions
from toolkit.graphs.native import Program
from toolkit.models import TensorDictAgent


class Hidden(Opaque):
    """As a clock or a file is."""

    scale = 1.0


@pytest.mark.parametrize(
    ("expected", "actual", "is_other"),
    [
        ([100.0, 1e-6], [100.01, 1.0001e-6], False),
        ([100.0, 1e-6], [100.0, 1.01e-6], True),
        ([1.0, 1.0], [1.0, math.nan], True),
        ([1.0, math.inf], [1.0, 1e30], True),
        ([1.0, math.nan], [1.0, math.nan], False),
    ],
)
def test_each_figure_is_judged_by_its_own_size(expected, actual, is_other):
    assert differs([torch.tensor(expected)], [torch.tensor(actual)], []) == is_other


@pytest.mark.parametrize(("step", "is_other"), [(1.0001e-3, False), (1.01e-3, True)])
def test_a_weight_is_judged_by_how_far_it_moved(step, is_other):
    before = torch.ones(3, 3)
    assert differs([before + 1e-3], [before + step], [before]) == is_other


@pytest.mark.parametrize(("calls", "doubtful"), [(1, ""), (9, "Up to 7 calls used an old value")])
def test_what_cannot_be_watched_is_found_by_a_later_check(calls, doubtful, capsys):
    hidden = Hidden()
    fit = Fit("on", lambda fit, batch: squared_error(fit, batch) * hidden.scale).train(calls)
    hidden.scale = 1.01
    assert not fit.train(7).update.compiled
    [line] = capsys.readouterr().err.splitlines()
    assert "such as a clock or a file" in line
    assert line.endswith(f"{doubtful}.")


def test_checks_go_on_and_take_a_small_share_of_the_time(monkeypatch):
    class Clock(Opaque):
        """A graph's call takes 1, and the function's own 100."""

        now = in_function = 0

        def perf_counter(self):
            return self.now

    def double(_, values):
        clock.now, clock.in_function = clock.now + 100, clock.in_function + 100
        return (), [2 * values]

    clock, one = Clock(), torch.ones(1)
    monkeypatch.setattr(graph, "time", clock)
    doubled = compiled(double, Mode(traces=True), subject=None)
    for call in range(100_000):
        doubled((), [one])
        clock.now += 1
        if call == 1_000:
            clock.in_function = 0
    assert 200 <= clock.in_function <= 0.02 * clock.now


def test_checks_change_no_bit(monkeypatch):
    def play():
        fit = Fit("on", network=lambda: nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Dropout()))
        return fit.train(20).losses, fit.network.state_dict(), torch.rand(())

    monkeypatch.setattr(graph.Graph, "is_due", lambda _: True)
    always = play()
    monkeypatch.setattr(graph.Graph, "is_due", lambda _: False)
    torch.testing.assert_close(always, play(), atol=0, rtol=0)


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_kernel_is_dropped_before_it_counts(factor, monkeypatch, capsys):
    def wrong(*given):
        program = Program(*given)
        return lambda *inputs: [result * factor for result in program(*inputs)]

    monkeypatch.setattr(graph, "Program", wrong)
    assert not assert_like_eager(lambda mode: Fit(mode).train(4)).update.compiled
    assert "its compiled form gave other results" in capsys.readouterr().err


@pytest.mark.parametrize(("wrong_calls", "stays"), [({8}, True), ({8, 9}, False)])
def test_a_kernel_that_has_passed_is_dropped_at_its_second_failure_in_a_row(wrong_calls, stays, monkeypatch):
    def wrong(*given):
        program = Program(*given)
        return lambda *inputs: [own * (1 + (len(fit.losses) + 1 in wrong_calls)) for own in program(*inputs)]

    monkeypatch.setattr(graph, "Program", wrong)
    fit = Fit("on")
    assert fit.train(10).update.compiled == stays


@pytest.mark.parametrize(("factor", "notice"), [(1, ""), (1.2, "in float32 and not in bfloat16")])
def test_bfloat16_is_checked_too(factor, notice, monkeypatch, capsys):
    def rounded(module, example, rounds):
        program = Program(module, example, rounds)
        return lambda *inputs: [result * (factor if rounds else 1) for result in program(*inputs)]

    monkeypatch.setattr(graph, "Program", rounded)
    left, right = torch.rand(2, 256, 256)
    product = compiled(lambda _, x: ((), [x @ right]), Mode(["cpu"], bfloat16=True), subject="It")
    for _ in range(4):
        torch.testing.assert_close(product((), [left])[1][0], left @ right, rtol=0.01, atol=0)
    assert product.is_compiled
    assert notice in (said := capsys.readouterr().err)
    assert bool(said) == bool(notice)


@pytest.mark.parametrize("reads", ["values", "hidden state"])
def test_a_policy_does_not_repeat_itself(reads, capsys):
    hidden = Hidden()

    def act(seen):
        return (
            torch.tensor([[row.max()] for row in seen]) if reads == "values" else seen[:, :1] * hidden.scale
        )

    spaces = EnvSource.from_settings(vars(small_config(env="Pendulum-v1"))).spaces
    agent = TensorDictAgent(lambda _: TensorDictModule(act, ["observation"], ["action"]), spaces)
    actor = agent.acting(2, GpuOptions(compiles=True, reports=True))
    for hidden.scale in (0.1, 0.2, 0.3):
        seen = {key: array + hidden.scale for key, array in spaces.empty_observations(2).items()}
        expected = hidden.scale if reads == "values" else hidden.scale**2
        np.testing.assert_allclose(actor.act(seen, np.zeros(2))["action"], expected, rtol=1e-5)
    assert capsys.readouterr().err.count("The policy runs eagerly") == 1
