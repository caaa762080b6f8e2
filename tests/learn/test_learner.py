import copy
import time

import pytest
import torch
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from tests.helpers import collect, small_config
from toolkit.learn import Learner, add_values
from toolkit.learn.step_runner import StepRunner

TORCH_OPTIMIZERS = {
    "adam": lambda weights: torch.optim.Adam(weights, eps=1e-5),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, eps=1e-5),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, eps=1e-5),
    "sgd": torch.optim.SGD,
}


def prepare(device="cpu", change=lambda model: None, updates=0, **settings):
    config = small_config(**{"env": "Pendulum-v1", "lr": 3e-3, "lr_schedule": "linear"} | settings)
    model, [collected] = collect(config)
    change(model)
    model, batch = model.to(device), collected.batch.to(device)
    model.observe(batch)
    batch = GAE(gamma=0.9, lmbda=0.9, value_network=None)(add_values(model, batch)).flatten()
    loss = ClipPPOLoss(model.actor, model.critic, functional=False, device="cpu")  # the learner moves it
    return model, loss, Learner(model, loss, config, updates=updates), batch


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def plain_step(model, optimizer, batch, lr):
    terms = ClipPPOLoss(model.actor, model.critic, functional=False)(batch)
    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_steps_and_state_equal_torch_optims(name):
    model, _, learner, batch = prepare(optimizer=name)
    twin, start = copy.deepcopy(model), weights(model)
    optimizer = TORCH_OPTIMIZERS[name](twin.parameters())
    for step in range(24):
        if step == 8:  # each side must be able to go on from the other's state
            optimizer = TORCH_OPTIMIZERS[name](twin.parameters())
            optimizer.load_state_dict(copy.deepcopy(learner.state_dict()))
        if step == 16 and name != "sgd":
            learner.load_state_dict(optimizer.state_dict())
        plain_step(twin, optimizer, batch, learner.schedule(step / 24))
        learner.step(batch)
    assert (weights(model) - start).abs().max() > 1e-3
    torch.testing.assert_close(weights(model), weights(twin), atol=1e-5, rtol=1e-4)


def test_burn_in_moves_only_the_critic_and_leaves_the_actors_adam_fresh():
    model, _, learner, batch = prepare()
    actor, critic = weights(model.network.actor), weights(model.network.critic)
    first_log_std = model.log_std.item()
    learner.schedule(0, critic_only=True)
    learner.step(batch, 2)
    assert torch.equal(weights(model.network.actor), actor)
    assert model.log_std.item() == first_log_std
    assert not torch.equal(weights(model.network.critic), critic)
    learner.schedule(0)
    learner.step(batch)
    moved = abs(model.log_std.item() - first_log_std)
    assert moved == pytest.approx(3e-3, rel=0.01)  # Adam's first step is its lr


def scheduled_updates(separately=False, **settings):
    model, loss, learner, batch = prepare(**settings)
    metrics = []
    for step in range(40):
        learner.schedule(step / 40, critic_only=step < 3)
        loss.clip_epsilon.fill_(0.2 * (1 - step / 40))
        model.observe(batch[step % 7 :: 7])
        if separately:
            for minibatch in batch.split(16):
                learner.apply(learner.gradient(minibatch)[0])
        else:
            metrics.append(learner.step(batch, 16))
    return learner, weights(model), metrics


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"separately": True}, marks=pytest.mark.slow),
        pytest.param({"env": "CartPole-v1"}, marks=pytest.mark.slow),
        *(
            pytest.param({"optimizer": name}, marks=pytest.mark.slow)
            for name in ("rmsprop", "adagrad", "sgd")
        ),
        pytest.param({"device": "cuda"}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_the_compiled_step_equals_the_eager_one_with_schedules_running(settings):
    eager, expected, expected_metrics = scheduled_updates(compile="off", **settings)
    compiled, actual, metrics = scheduled_updates(compile="on", **settings)
    assert compiled.compiled
    assert not eager.compiled
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
    for got, wanted in zip(metrics, expected_metrics, strict=True):
        assert got == pytest.approx(wanted, abs=1e-4, rel=1e-3)


def test_several_batches_in_one_call_equal_one_call_each():
    (joined, _, one, batch), (apart, _, other, _) = prepare(), prepare()
    batches = [batch, batch, batch[:16]]
    metrics, each = one.step(iter(batches), 16), [other.step(own, 16)["loss"] for own in batches]
    assert torch.equal(weights(joined), weights(apart))
    assert metrics["loss"] == pytest.approx((2 * each[0] + 2 * each[1] + each[2]) / 5)


def test_gradient_then_apply_equals_step():
    assert torch.equal(scheduled_updates(separately=True)[1], scheduled_updates()[1])


class Branching(torch.nn.Module):
    def forward(self, values):
        return values if values.sum() > 0 else -values


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, values):
        self.calls += 1
        return values / self.calls


class Clock(torch.nn.Module):
    def forward(self, values):
        return values * (0.5 + time.time_ns() % 1009 / 1009)  # a larger factor would saturate the tanh


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Branching(), "cannot be traced"),
        (Counting(), "critic.1.calls changes"),
        (Clock(), "other results when traced"),
        (torch.nn.Identity(), "no C++ compiler"),
    ],
)
def test_it_falls_back_to_eager_and_says_why_once(layer, reason, monkeypatch, capsys):
    if "compiler" in reason:
        monkeypatch.setenv("CXX", "no-such-compiler")
    model, _, learner, batch = prepare(
        compile="on", change=lambda model: model.network.critic.insert(1, layer)
    )
    start = weights(model)
    learner.step(batch, 8)
    [line] = capsys.readouterr().err.splitlines()
    assert reason in line
    assert not learner.compiled
    assert not torch.equal(weights(model), start)


@pytest.mark.parametrize(("updates", "tries"), [(1000, False), (100_000, True)])
def test_auto_compiles_only_long_runs(updates, tries, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    _, _, learner, batch = prepare(compile="auto", updates=updates)
    learner.step(batch)
    assert ("compiler" in capsys.readouterr().err) == tries


@pytest.mark.parametrize("env", ["Pendulum-v1", "FrozenLake-v1", "toolkit/Catch-v0"])
@pytest.mark.parametrize("optimizer", TORCH_OPTIMIZERS)
def test_no_tensor_is_left_on_the_cpu(env, optimizer, monkeypatch):
    """The meta device, like CUDA, refuses to mix with CPU tensors. It has no values, so none are read."""
    monkeypatch.setattr(StepRunner, "metrics", lambda self, outcomes: outcomes[-1][1][0])
    with torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True):
        _, loss, learner, batch = prepare(device="meta", env=env, optimizer=optimizer)
    learner.schedule(0.5, critic_only=True)
    assert learner.step(batch, 16).is_meta
    assert all(
        tensor.is_meta
        for tensor in [*learner.optimizer.tensors.values(), *loss.buffers(), *batch.values(True, True)]
    )
