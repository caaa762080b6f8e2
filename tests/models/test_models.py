import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tensordict import TensorDict
from torch.distributions import Categorical, Independent, Normal
from torchrl.envs import ExplorationType, set_exploration_type

from tests.helpers import collect, make_model, small_config
from toolkit import InputError
from toolkit.models import ActorCritic, Policy
from toolkit.models.architecture import Architecture
from toolkit.models.distribution import ActionDistribution
from toolkit.models.moments import RunningMoments
from toolkit.spaces import Spaces


@pytest.mark.parametrize("continuous", [False, True])
def test_the_distribution_equals_torchs_and_ignores_greedy_mode(continuous):
    torch.manual_seed(0)
    outputs, log_std = torch.randn(5, 3), torch.randn(3) / 2
    spaces = Spaces(Discrete(1), Box(-1, 1, (3,)) if continuous else Discrete(3))
    ours = ActionDistribution(spaces, outputs, log_std if continuous else None)
    theirs = Independent(Normal(outputs, log_std.exp()), 1) if continuous else Categorical(logits=outputs)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        draws = ours.sample((20_000,))
    torch.testing.assert_close(ours.log_prob(draws[0]), theirs.log_prob(draws[0].squeeze(-1)))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    if continuous:
        torch.testing.assert_close(draws.mean(0), outputs, atol=0.06, rtol=0)
        torch.testing.assert_close(draws.std(0), theirs.stddev, atol=0.06, rtol=0)
    else:
        torch.testing.assert_close(
            (draws == torch.arange(3)).float().mean(0), theirs.probs, atol=0.02, rtol=0
        )


def test_the_stored_density_is_that_of_the_unclipped_sample():
    model, [collected] = collect(small_config(env="Pendulum-v1", log_std=2.0))
    batch = collected.batch
    assert batch["action"].abs().max() > 2
    assert 10 < batch["action"].std() < 20
    expected = Normal(model(batch)[0], 2 * np.exp(2.0)).log_prob(batch["action"]).squeeze(-1)
    torch.testing.assert_close(batch["action_log_prob"], expected)


def test_moments_equal_those_of_all_the_rows():
    moments, rows = RunningMoments(2), 1000 + torch.randn(50, 2, dtype=torch.float64)
    for part in rows.split([1, 30, 19]):
        moments.add(moments.sums(part))
    torch.testing.assert_close(moments.mean, rows.mean(0))
    torch.testing.assert_close(moments.variance, rows.var(0, correction=0))
    assert moments.count == 50


def test_rewards_are_scaled_by_the_spread_of_discounted_returns():
    model, batches = collect(small_config(env="tests.tiny_envs:Counter", gamma=0.5, steps=2), batches=3)
    seen = torch.cat([collected.batch["discounted_return"][0] for collected in batches])
    assert seen.tolist() == [1, 1.5, 1.75, 1, 1.5, 1.75]
    for collected in batches:
        model.observe(collected.batch)
    scaled = model.scale_rewards(torch.ones(1))
    assert scaled.item() == pytest.approx(1 / np.std([1, 1.5, 1.75]))
    assert model.unscale_value(scaled).item() == pytest.approx(1)


def test_a_policy_obeys_a_mask_and_checks_its_input():
    policy = Policy(make_model(small_config(env="Acrobot-v1"))[1], seed=0)
    assert {policy.act(np.zeros(6), mask=[1, 0, 1], sample=True) for _ in range(40)} == {0, 2}
    with pytest.raises(InputError, match="one must be true"):
        policy.act(np.zeros(6), mask=[0, 0, 0])
    with pytest.raises(InputError, match=r"shape \(1,\).*\(6,\)"):
        policy.act(np.zeros(1))


def test_normalised_images_have_each_pixels_own_mean_and_spread():
    spaces = Spaces(Box(0, 255, (2, 3, 4), np.uint8), Discrete(2))
    model = ActorCritic(spaces, Architecture(normalize_rewards=False, normalize_images=True))
    images = torch.randint(100, 220, (5, 20, 2, 3, 4), dtype=torch.uint8)
    played, given = torch.arange(20).expand(5, 20) < 15, images.clone()
    model.observe(TensorDict({"observation": images, ("collector", "mask"): played}, [5, 20]))
    [stack], seen = model.network.encoder.convolutions, []
    stack.layers.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model({"observation": images[played]})
    pixels = images[played].float()
    torch.testing.assert_close(
        seen[0], (pixels - pixels.mean(0)) / pixels.std(0, correction=0), atol=1e-3, rtol=0
    )
    assert images.equal(given)
    model.normalizer.of("observation").scale.fill_(1e4)  # as for a pixel that has never changed
    model({"observation": images[0, :1]})
    torch.testing.assert_close(seen[1], 32 * (pixels[:1] - pixels.mean(0)) / 255, atol=1e-3, rtol=0)


def test_the_siamese_network_standardises_a_goal_as_it_does_a_view():
    views = Box(-np.inf, np.inf, (1, 1))
    spaces = Spaces(Dict(history=views, goal=views, scene=Discrete(1)), Discrete(2))
    model = ActorCritic(spaces, Architecture(network="siamese", hidden=(2, 2, 2), normalize_rewards=False))
    columns = {"history": torch.tensor([[[8.0]], [[12.0]]]), "goal": torch.full((2, 1, 1), 16.0)}
    columns |= {"scene": torch.zeros(2, dtype=torch.long)}
    batch, seen = TensorDict({f"observation/{key}": value for key, value in columns.items()}, [2]), []
    model.observe(batch)
    model.network.embed.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(batch)
    assert seen[0].flatten().tolist() == pytest.approx([-1, 3, 1, 3])
