import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.objectives import A2CLoss, ClipPPOLoss
from torchrl.objectives.value import GAE

from tests.helpers import collect, make_model, small_config
from tests.tiny_envs import Counter
from toolkit.learn import Learner, add_values, explained_variance, gae_despite_lag, standardize


def counter_batch(end, length, value_weight, value_bias, steps):
    """Rewards are 1, observations count up from 0, and the critic is linear in them."""
    settings = {"env_kwargs": {"end": end, "length": length}, "steps": steps, "envs": 1}
    model, [collected] = collect(small_config(env=Counter, hidden=(), normalize=False, **settings))
    torch.nn.init.constant_(model.network.critic[-1].weight, value_weight)
    torch.nn.init.constant_(model.network.critic[-1].bias, value_bias)
    return add_values(model, collected.batch)


@pytest.mark.parametrize(("end", "target"), [("truncated", 10.9), ("terminated", 1), ("both", 1)])
def test_a_time_limit_bootstraps_from_the_final_observation(end, target):
    batch = counter_batch(end, length=1, value_weight=6, value_bias=4, steps=3)  # V is 4, then 10
    batch = GAE(gamma=0.99, lmbda=0.95, value_network=None)(batch)
    assert batch["value_target"].flatten().tolist() == pytest.approx([target] * 3)


def test_a_last_reward_reaches_every_step():
    batch = counter_batch("terminated", length=4, value_weight=0, value_bias=0, steps=4)
    batch["next", "reward"] = batch["next", "done"].float()
    batch = GAE(gamma=1.0, lmbda=1.0, value_network=None)(batch)
    assert batch["advantage"].flatten().tolist() == pytest.approx([1, 1, 1, 1])


def two_step_loss(loss_class, log_probs, old_log_probs):
    config = small_config(env=Counter, hidden=(), normalize=False)
    _, model = make_model(config)
    with torch.no_grad():  # the observation is action 0's logit
        model.network.actor[-1].weight.copy_(torch.tensor([[1.0], [0.0]]))
    columns = {
        "observation": torch.tensor(log_probs).exp().logit().unsqueeze(-1),
        "action": torch.zeros(2, 1, dtype=torch.int64),
        "action_log_prob": torch.tensor(old_log_probs),
        "advantage": torch.tensor([[1.0], [-1.0]]),
        "value_target": torch.zeros(2, 1),
    }
    loss = loss_class(model.actor, model.critic, functional=False)
    return Learner(model, loss, config).gradient(TensorDict(columns, [2]))[1]


def test_ppo_pairs_each_ratio_with_its_own_advantage():
    metrics = two_step_loss(ClipPPOLoss, [-1.0, -2.0], [-1 - math.log(1.1), -2 - math.log(0.9)])
    assert metrics["loss_policy"] == pytest.approx(-0.1, abs=1e-6)
    assert metrics["kl"] == pytest.approx(-(math.log(1.1) + math.log(0.9)) / 2, abs=1e-6)


def test_a2c_pairs_each_log_probability_with_its_own_advantage():
    assert two_step_loss(A2CLoss, [-1.0, -2.0], [0.0, 0.0])["loss_policy"] == pytest.approx(-0.5)


def test_standardize_and_explained_variance():
    assert standardize(torch.tensor([0.0, 10.0])).tolist() == [-1, 1]
    assert standardize(torch.tensor([3.0])).tolist() == [0]
    columns = {"value_target": torch.tensor([0.0, 4.0]), "state_value": torch.tensor([1.0, 3.0])}
    assert explained_variance(TensorDict(columns)) == pytest.approx(0.75)


@given(st.lists(st.sampled_from(["", "terminated", "truncated", "both"]), min_size=1, max_size=12))
def test_advantages_equal_a_plain_loops_for_any_pattern_of_ends(ends):
    _, model = make_model(small_config(env=Counter, normalize=False))
    seen, final, rewards = torch.randn(3, len(ends), 1)
    after = torch.stack(
        [final[t] if end or t == len(ends) - 1 else seen[t + 1] for t, end in enumerate(ends)]
    )
    terminated, truncated = (
        torch.tensor([[end in (kind, "both")] for end in ends]) for kind in ("terminated", "truncated")
    )
    outcome = {"observation": after, "reward": rewards, "terminated": terminated, "truncated": truncated}
    columns = {
        "observation": seen,
        "action": torch.zeros(len(ends), 1),
        "next": outcome | {"done": terminated | truncated},
    }
    batch = GAE(gamma=0.9, lmbda=0.8, value_network=None)(
        add_values(model, TensorDict(columns, [len(ends)])[None])
    )
    advantage = 0
    for t in reversed(range(len(ends))):
        value, next_value = (model({"observation": o[t][None]})[1].item() for o in (seen, after))
        error = rewards[t].item() + (0 if terminated[t] else 0.9 * next_value) - value
        advantage = error + (0 if ends[t] else 0.9 * 0.8 * advantage)
        assert batch["advantage"][0, t].item() == pytest.approx(advantage, abs=1e-4)


def lagged(ratios, dtype=torch.int64):
    """Three steps with rewards of 1 and values of 0, of which the second ends an episode."""
    zeros, ends = torch.zeros(1, 3, 1), torch.tensor([False, True, False]).view(1, 3, 1)
    after = {"reward": zeros + 1, "state_value": zeros + 2, "done": ends, "terminated": ends}
    densities = {"action_log_prob": torch.zeros(1, 3), "current_log_prob": torch.tensor([ratios]).log()}
    return TensorDict({"action": zeros.to(dtype), "state_value": zeros, "next": after, **densities}, [1, 3])


def test_a_lagged_batch_is_weighted_and_cut_by_how_likely_its_actions_now_are():
    batch = gae_despite_lag(lagged([9.0, 0.5, 0.25]), gamma=0.5, gae_lambda=0.8)
    # The errors are 2, 1 and 2. The second reaches the first by 0.5 * 0.8 * 0.5.
    assert batch["advantage"].flatten().tolist() == pytest.approx([2.2, 1, 2])
    assert batch["value_target"].flatten().tolist() == pytest.approx([2.2, 0.5, 0.5])
    assert batch["importance"].flatten().tolist() == pytest.approx([4, 0.5, 0.25])
    assert batch["action_log_prob"].exp().flatten().tolist() == pytest.approx([9, 0.5, 0.25])


@pytest.mark.parametrize(("ratio", "dtype"), [(1.0, torch.int64), (0.5, torch.float32)])
def test_with_no_lag_or_with_box_actions_the_advantages_are_gaes(ratio, dtype):
    corrected = gae_despite_lag(lagged([ratio] * 3, dtype), gamma=0.5, gae_lambda=0.8)
    plain = GAE(gamma=0.5, lmbda=0.8, value_network=None)(lagged([1.0] * 3))
    for key in ("advantage", "value_target"):
        torch.testing.assert_close(corrected[key], plain[key])
