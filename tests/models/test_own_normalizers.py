"""A user's own actor and critic, with the normalisers and `add_values`."""

from dataclasses import dataclass

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import toolkit
from tests.helpers import last_checkpoint
from tests.recipes.test_off_policy import train as train_off_policy
from tests.tiny_envs import Counter, Match
from toolkit.collect import make_collector
from toolkit.config import AgentConfig, NormalizerSettings, OptimizerSettings, setting
from toolkit.learn import Learner, OffPolicyConfig, add_values
from toolkit.models import perceptron
from toolkit.recipes import sac
from toolkit.run import Run


@dataclass(frozen=True, kw_only=True)
class Config(AgentConfig, NormalizerSettings, OptimizerSettings):
    collector: str = "inline"
    steps: int = 8
    lr: float = 0.02


def make_policy(spaces):
    body = perceptron(spaces, [8], spaces.options, ["logits"])
    return ProbabilisticActor(body, ["logits"], distribution_class=Categorical, return_log_prob=True)


def train(config, prepare=add_values):
    with Run(config) as run:
        agent = run.make_agent(make_policy)
        critic = perceptron(agent.spaces, [8], 1, ["state_value"])
        gae = GAE(gamma=config.gamma, lmbda=0.9, value_network=None)
        learner = Learner(agent, ClipPPOLoss(agent.policy, critic, functional=False), config)
        collector = make_collector(run.env, agent, config)
        run.track(model=agent, learner=learner)
        for batch in run.batches(collector):
            run.log(learner.step(gae(prepare(agent, batch, critic))))
            collector.update_weights()
    return run.result


def test_it_learns_from_observations_near_1000_and_acts_alike_when_loaded(tmp_path):
    result = train(Config(env=Match, env_kwargs={"offset": 1000}, frames=1920, out=tmp_path))
    policy = toolkit.load_policy(result.path, network=make_policy)
    assert [policy.act([999]), policy.act([1001])] == [-1, 0]


def test_values_come_from_standardised_observations_and_a_cut_episodes_final_one(tmp_path):
    seen = []

    def prepare(agent, batch, critic):
        seen.append(add_values(agent, batch, TensorDictModule(torch.clone, ["observation"], ["state_value"])))
        return add_values(agent, batch, critic)

    settings = {"envs": 1, "steps": 3, "frames": 3, "normalize_rewards": False, "reward_scale": 4}
    train(Config(env=Counter, env_kwargs={"end": "truncated"}, out=tmp_path, **settings), prepare)
    [batch], unit = seen, 1.5**0.5  # 0, 1 and 2 have the mean 1 and the variance 2/3
    assert batch["state_value"].flatten().tolist() == pytest.approx([-unit, 0, unit])
    assert batch["next", "state_value"].flatten().tolist() == pytest.approx([0, unit, 2 * unit])
    assert batch["next", "reward"].flatten().tolist() == [4, 4, 4]
    assert batch["current_log_prob"].shape == (1, 3)


def test_training_on_raw_observations_is_refused(tmp_path):
    def raw(agent, batch, critic):
        critic(batch["next"])
        return critic(batch).detach()

    with pytest.raises(toolkit.InputError, match="observations reach a loss only through"):
        train(Config(env=Match, frames=128, out=tmp_path / "a"), raw)
    with pytest.raises(toolkit.InputError, match="rewards reach a loss only through"):
        train(Config(env=Match, frames=128, out=tmp_path / "b"), lambda a, b, c: raw(a, a.normalized(b), c))


def test_a_batch_is_standardised_only_once(tmp_path):
    def twice(agent, batch, critic):
        return add_values(agent, agent.normalized(batch), critic)

    for prepare in (twice, add_values):
        train(
            Config(env=Match, env_kwargs={"offset": 5}, frames=128, out=tmp_path / prepare.__name__), prepare
        )
    torch.testing.assert_close(*(last_checkpoint(run)["model_state_dict"] for run in tmp_path.iterdir()))


def test_a_users_setting_that_shares_a_name_with_ours_stays_theirs(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Own(OffPolicyConfig):
        reward_scale: float = setting(5.0, "Applied by the recipe.")
        core: str = setting("transformer", "Built by the recipe.")

    with Run(Own(env=Match, out=tmp_path)) as run:
        agent = run.make_agent(make_policy)
    assert not agent.normalizer.changes_rewards
    assert not agent.front.has_layers


def test_an_off_policy_runs_encoder_is_not_imported_unasked(tmp_path):
    name = "tests.recipes.test_settings:linear_encoder"
    train_off_policy(sac, tmp_path, env="Pendulum-v1", encoder=name, frames=64)
    assert "front.encoder.module.weight" in last_checkpoint(tmp_path)["model_state_dict"]
    with pytest.raises(toolkit.InputError, match=r"encoder.*is code that would be imported"):
        toolkit.load_policy(tmp_path)
    assert toolkit.load_policy(tmp_path, encoder=name).act([1, 0, 0]).shape == (1,)
