"""What a loop changes between updates counts at once, and a rare change leaves the update compiled."""

import copy
import functools
import gc
import os
import types

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

from tests.graphs.fitting import Fit, assert_like_eager, squared_error
from tests.parallel.on_ranks import on_ranks
from toolkit.collect import make_collector
from toolkit.learn import Replay, Update
from toolkit.recipes import dqn, sac
from toolkit.run import Run

SCALE = 1.0
elsewhere = types.ModuleType("elsewhere")


class Indirect:
    @property
    def scale(self):
        return SCALE

    @staticmethod
    def static():
        return SCALE

    def by_name(self, network):
        return getattr(network, "_".join(["own", "scale"]))


def set_global(fit, value):
    globals()["SCALE"] = value


def set_hook(fit, value):
    if value > 1:
        fit.network[0].register_forward_hook(lambda layer, inputs, output: output * value)


def set_gradient_hook(fit, value):
    if value > 1:
        fit.network[0].weight.register_hook(lambda gradient: -gradient)


def set_target(fit, value):
    fit.nets = getattr(fit, "nets", nn.ModuleDict())
    fit.nets["target"] = copy.deepcopy(fit.network).requires_grad_(False)


def set_table(fit, value):
    fit.table = getattr(fit, "table", np.ones((101, 100), np.float32))
    fit.table.fill(value)


def set_moments(fit, value):
    fit.moments = getattr(fit, "moments", RunningMeanStd())
    fit.moments.var = np.float64(value)


def set_weights(fit, value):
    fit.network[0].weight.data = fit.network[0].weight.data * value


def set_own_scale(fit, value):
    fit.network.own_scale = int(value)


# How the step reads a factor, and how the loop sets it.
CHANGES = {
    "a global of another module": (lambda fit: elsewhere.scale, lambda _, v: setattr(elsewhere, "scale", v)),
    "a global behind a property": (lambda fit: Indirect().scale, set_global),
    "a global behind a static method": (lambda fit: Indirect.static(), set_global),
    "an attribute of a stock module": (lambda fit: fit.network.own_scale, set_own_scale),
    "an attribute with a computed name": (lambda fit: Indirect().by_name(fit.network), set_own_scale),
    "an attribute of another library's object": (lambda fit: float(fit.moments.var), set_moments),
    "a large array": (lambda fit: float(fit.table.mean()), set_table),
    "a partial": (lambda fit: fit.own(), lambda fit, v: setattr(fit, "own", functools.partial(abs, v))),
    "an environment variable": (
        lambda fit: float(os.environ["TEST_SCALE"]),
        lambda _, v: os.environ.update(TEST_SCALE=str(v)),
    ),
    "a target network": (lambda fit: fit.nets["target"][3].bias.abs().sum(), set_target),
    "a dropout rate": (lambda fit: 1, lambda fit, v: setattr(fit.network[1], "p", (v - 1) / 4)),
    "a layer": (lambda fit: 1, lambda fit, v: v > 1 and fit.network.__setitem__(2, nn.ReLU())),
    "a forward hook": (lambda fit: 1, set_hook),
    "a hook on a gradient": (lambda fit: 1, set_gradient_hook),
    "a weight's memory": (lambda fit: 1, set_weights),
    "the optimiser's state": (lambda fit: 1, lambda fit, v: fit.optimizer.state.clear()),
    "the optimiser's betas": (
        lambda fit: 1,
        lambda fit, v: fit.optimizer.param_groups[0].update(betas=(0.9 / v, 0.999)),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_one_change_counts_at_once_and_is_traced_again(name, monkeypatch, capsys):
    monkeypatch.setenv("TEST_SCALE", "")
    read, write = CHANGES[name]

    def play(mode):
        fit = Fit(mode, lambda fit, batch: squared_error(fit, batch) * read(fit))
        for value in (1.0, 3.0):
            write(fit, value)
            fit.train(5)  # no check falls on the sixth
        return fit

    assert assert_like_eager(play).update.compiled
    assert capsys.readouterr().err == ""


def scaled(fit, batch):
    return squared_error(fit, batch) * fit.scale


def train_with_scales(fit, scales, steps=1):
    for fit.scale in scales:
        fit.train(steps)
    return fit


def test_a_change_that_keeps_coming_goes_eager_until_it_stops(capsys):
    fit = assert_like_eager(lambda mode: train_with_scales(Fit(mode, scaled), range(8)))
    assert not fit.update.compiled
    [line] = capsys.readouterr().err.splitlines()
    assert "scale changes" in line
    assert fit.train(102).update.compiled


def test_rare_changes_never_go_eager(capsys):
    assert train_with_scales(Fit("on", scaled), range(5), steps=100).update.compiled
    assert capsys.readouterr().err == ""


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_step(request):
    def count(*_):
        global SCALE
        SCALE += 1

    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    request.addfinalizer(functools.partial(gc.callbacks.remove, count))
    gc.set_threshold(20)
    gc.callbacks.append(count)
    assert Fit("on").train(1).update.compiled


def test_a_change_on_one_rank_is_followed_by_all():
    def run(ranks):
        fits = [Fit(mode, scaled, ranks=ranks) for mode in ("on", "off")]
        for fit in fits:
            train_with_scales(fit, [1, 1 + 2 * ranks.rank], steps=3)
        return fits[0].update.compiled, *(fit.losses for fit in fits)

    for compiled, actual, expected in on_ranks(2, run):
        assert compiled
        assert actual == pytest.approx(expected, rel=1e-4)


def test_the_loop_may_step_along_the_gradients_that_an_update_leaves():
    def play(mode):
        fit, kept = Fit(mode), []
        outer = torch.optim.SGD(fit.network.parameters(), 0.1)
        for _ in range(6):
            kept.append(fit.train(1).network[0].weight.grad)
            outer.step()
        fit.losses += [gradient.norm().item() for gradient in kept]
        return fit

    assert assert_like_eager(play).update.compiled


def test_autocast_around_an_update_counts_at_once():
    fit, sizes = Fit("on", lambda fit, batch: (y := fit.network(batch["x"])).sum() * 0 + y.element_size()), []
    for is_on in [False] * 5 + [True] * 2 + [False]:
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            sizes.append(fit.train(1).losses[-1])
    assert sizes == [4] * 5 + [2] * 2 + [4]


@pytest.mark.parametrize("changes", [True, False])
def test_a_step_may_read_the_run_and_the_replay_memory(changes, tmp_path):
    config = sac.Config(hidden=(4,), frames=96, warm_up=0, compile="on", eval_episodes=1, out=tmp_path)
    with Run(config) as run:
        agent = run.make_agent(sac.make_policy, hidden=config.hidden)
        replay = Replay(agent, config, run.env)

        def step(batch):
            count = replay.frames + run.frames if changes else config.frames
            return {"count": torch.full((), count, device=run.device)}

        update = Update(step, config, optimizers=[])
        run.track(model=agent, replay=replay)
        for batch in run.batches(make_collector(run.env, agent, config)):
            replay.extend(batch)
            assert update(replay.sample(4))["count"] == (replay.frames + run.frames if changes else 96)
    assert update.compiled != changes


def test_a_run_that_has_gone_eager_resumes_to_the_bit(tmp_path, monkeypatch):
    make_loss, losses = dqn.make_loss, []
    monkeypatch.setattr(dqn, "make_loss", lambda *given: losses.append(make_loss(*given)) or losses[-1])

    def alternate(run):
        losses[-1].double_dqn = run.epochs % 2 == 0

    def train(name, frames):
        settings = {"preset": "none", "env": "CartPole-v1", "hidden": (8,), "warm_up": 0, "steps": 4}
        settings |= {"minibatch": 8, "replay_ratio": 4, "eval_episodes": 1, "compile": "on", "resume": True}
        settings |= {"epsilon_frames": 99, "lr_schedule": "constant"}
        dqn.train(dqn.Config(**settings, frames=frames, out=tmp_path / name), alternate)
        return losses[-1].state_dict()

    whole, _, parts = train("whole", 64), train("parts", 32), train("parts", 64)
    tensors = [{k: v for k, v in own.items() if isinstance(v, torch.Tensor)} for own in (whole, parts)]
    torch.testing.assert_close(*tensors, atol=0, rtol=0)
