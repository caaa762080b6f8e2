"""A `Learner` with losses that bring networks, inputs or state of their own."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss, LossModule
from torchrl.objectives.value import GAE

from tests.helpers import collect, last_checkpoint, make_model, small_config
from tests.learn import parts
from tests.tiny_envs import Everything
from toolkit.collect import make_collector
from toolkit.learn import Learner, add_values
from toolkit.models.distribution import ActionDistribution
from toolkit.run import Run

MODES = pytest.mark.parametrize("mode", ["off", "on"])


def prepared(make_loss, mode, **settings):
    config = small_config(**{"compile": mode, "lr": 0.01} | settings)
    model, [collected] = collect(config)
    batch = GAE(gamma=0.9, lmbda=0.9, value_network=None)(add_values(model, collected.batch)).flatten()
    loss = make_loss(model)
    return model, loss, Learner(model, loss, config), batch


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().clone()


class Curious(ClipPPOLoss):
    def __init__(self, model):
        super().__init__(model.actor, model.critic, functional=False)
        self.guess, self.target = nn.Linear(4, 2), nn.Linear(4, 2).requires_grad_(False)

    def forward(self, batch):
        error = (self.guess(batch["observation"]) - self.target(batch["observation"])).square()
        return super().forward(batch).set("loss_novelty", error.mean()).set("worst", error.max())


@MODES
def test_a_network_inside_the_loss_trains_and_its_terms_are_logged(mode):
    _, loss, learner, batch = prepared(Curious, mode)
    target, metrics = flat(loss.target), [learner.step(batch) for _ in range(30)]
    assert metrics[-1]["loss_novelty"] < 0.5 * metrics[0]["loss_novelty"] < metrics[0]["worst"]
    assert torch.equal(flat(loss.target), target)
    assert learner.compiled == (mode == "on")


def test_a_network_inside_the_loss_resumes(tmp_path):
    def train(out, frames):
        config = small_config(out=tmp_path / out, frames=frames, resume=True)
        with Run(config) as run:
            model = run.make_model()
            learner = Learner(model, loss := Curious(model), config)
            collector, advantage = (
                make_collector(run.env, model, config),
                GAE(gamma=0.9, lmbda=0.9, value_network=None),
            )
            run.track(model=model, learner=learner)
            for batch in run.batches(collector):
                learner.step(advantage(add_values(model, batch)))
        return flat(loss)

    train("parts", 64)
    assert torch.equal(train("parts", 128), train("whole", 128))
    assert last_checkpoint(tmp_path / "parts")["optimizer_state_dict"].keys() == {"state", "param_groups"}


class Mirrored(ClipPPOLoss):
    def forward(self, batch):
        mirrored = batch.copy().set("observation", -batch["observation"])
        gap = self.critic_network(mirrored)["state_value"] - self.critic_network(batch.copy())["state_value"]
        return super().forward(batch).set("loss_symmetry", gap.square().mean())


@MODES
def test_a_loss_that_alters_an_observation_gets_its_own_outputs(mode):
    model, _, learner, batch = prepared(lambda m: Mirrored(m.actor, m.critic, functional=False), mode)
    values = [model({"observation": sign * batch["observation"]})[1] for sign in (1, -1)]
    expected = (values[0] - values[1]).square().mean().item()
    assert learner.step(batch)["loss_symmetry"] == pytest.approx(expected, rel=1e-4)
    assert expected > 1e-3


def test_the_network_runs_once_for_an_unaltered_batch():
    model, _, learner, batch = prepared(lambda m: ClipPPOLoss(m.actor, m.critic, functional=False), "off")
    calls = []
    model.network.register_forward_hook(lambda *_: calls.append(1))
    learner.step(batch)
    assert calls == [1]


@MODES
def test_another_actor_in_the_loss_trains_and_the_idle_one_is_named(mode, capsys):
    actor = parts.gaussian(actions=1)
    _, _, learner, batch = prepared(
        lambda m: ClipPPOLoss(actor, m.critic, functional=False), mode, env="Pendulum-v1"
    )
    before = flat(actor)
    learner.step(batch.set("action", batch["action"].tanh()))
    assert not torch.equal(flat(actor), before)
    assert "do not train: model.log_std, model.network.actor.0.weight" in capsys.readouterr().err


@MODES
def test_a_functional_loss_equals_one_that_is_not(mode):
    def trained(functional):
        model, _, learner, batch = prepared(
            lambda m: ClipPPOLoss(m.actor, m.critic, functional=functional), mode
        )
        learner.step(batch, 8)
        assert learner.compiled == (mode == "on")
        return flat(model)

    torch.testing.assert_close(trained(True), trained(False))


class Cloning(LossModule):
    def __init__(self, model):
        super().__init__()
        self.actor = model.actor

    def forward(self, batch):
        return {"loss": -self.actor.get_dist(batch).log_prob((batch["next", "reward"] > 0).long()).mean()}


@MODES
def test_a_loss_of_ones_own_reads_any_entry(mode):
    _, _, learner, batch = prepared(Cloning, mode, lr=0.1)
    first, *_, last = (learner.step(batch)["loss"] for _ in range(20))
    assert first == pytest.approx(0.693, abs=0.01)
    assert last < 0.05


def test_the_kl_penalty_starts_at_zero_and_its_weight_adapts():
    _, loss, learner, batch = prepared(lambda m: KLPENPPOLoss(m.actor, m.critic, functional=False), "off")
    first, second = learner.step(batch), learner.step(batch)
    assert first["kl"] == pytest.approx(0, abs=1e-7)
    assert second["kl"] > 1e-6
    assert learner._loss_state.state_dict() == {"beta": loss.beta} != {"beta": 1}


def test_the_divergence_equals_torchs():
    _, model = make_model(small_config(env=Everything, ignore_keys=["note"]))
    rows = torch.randn(2, 5)
    ours = [ActionDistribution.unpacked(model.spaces, row) for row in rows]
    choices, values = (
        [make(row) for row in rows]
        for make in (lambda r: Categorical(logits=r[:3]), lambda r: Normal(r[3], r[4].exp()))
    )
    torch.testing.assert_close(kl_divergence(*ours), kl_divergence(*choices) + kl_divergence(*values))
