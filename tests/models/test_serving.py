"""A policy behind a service: many rows at once, probabilities, and bad input."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import toolkit
from tests.helpers import small_config
from tests.tiny_envs import Everything, Forbidden
from toolkit.models import ActorCritic, Policy, Spaces, TensorDictAgent
from toolkit.recipes import dqn, ppo, sac

VECTOR, NESTED = Box(-1, 1, (3,)), Dict(a=Box(-1, 1, (2,)), b=Tuple([Discrete(4)]))


def policy_for(observations=VECTOR, actions=None, **settings):
    torch.manual_seed(0)
    model = ActorCritic.from_config(
        Spaces(observations, actions or Discrete(3, start=1)), small_config(sequence=4, **settings)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return Policy(model, seed=0)


def drawn(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


@pytest.mark.parametrize("observations", [VECTOR, NESTED, Discrete(5)], ids=str)
@pytest.mark.parametrize("actions", [Discrete(3, start=1), Box(5, 35, (2,)), MultiDiscrete([2, 3])], ids=str)
def test_a_batch_gives_what_each_row_gives_alone(observations, actions):
    policy, seen = policy_for(observations, actions), drawn(observations, 7)
    alone, together = [policy.act(one) for one in seen], policy.act_batch(seen)
    assert together.shape == (7, *actions.shape)
    np.testing.assert_allclose(together, alone, rtol=1e-5)
    assert policy.act_batch(seen[:0]).shape == (0, *actions.shape)


def test_nested_observations_may_have_the_leading_axis_inside_and_nested_actions_come_as_a_list():
    policy, seen = policy_for(NESTED, Dict(pick=Discrete(3))), drawn(NESTED, 4)
    inside = {"a": np.stack([one["a"] for one in seen]), "b": ([one["b"][0] for one in seen],)}
    assert policy.act_batch(inside) == [policy.act(one) for one in seen]


def test_each_row_has_its_own_state_and_can_be_reset_alone():
    settings = {"actions": Box(-99, 99, (1,)), "core": "lstm", "core_size": 4}
    policy, singles = policy_for(**settings), [policy_for(**settings) for _ in range(3)]
    for step, seen in enumerate(np.reshape(drawn(VECTOR, 15), (5, 3, 3))):
        if step in (2, 3):
            policy.reset([1] if step == 2 else np.array([False, True, False]))
            singles[1].reset()
        policy.act(seen[0])
        expected = [single.act(one) for single, one in zip(singles, seen, strict=True)]
        np.testing.assert_allclose(policy.act_batch(seen), expected, atol=1e-3)
    with pytest.raises(toolkit.InputError, match="each of 3 rows, and got 2"):
        policy.act_batch(seen[:2])
    policy.reset()
    assert len(policy.act_batch(seen[:2])) == 2


def test_probabilities_are_those_of_sampling_and_obey_a_mask():
    policy, seen = policy_for(hidden=()), np.float32([0.1, 0.2, 0.3])
    for mask in (None, [True, False, True]):
        chances = policy.probabilities(seen, mask)
        sampled = policy.act_batch([seen] * 4000, mask and [mask] * 4000, sample=True)
        assert np.bincount(sampled - 1, minlength=3) / 4000 == pytest.approx(chances, abs=0.025)
    assert (chances[1], chances.sum()) == (0, pytest.approx(1))
    with pytest.raises(toolkit.InputError, match="continuous"):
        policy_for(actions=VECTOR).probabilities(seen)


@pytest.mark.parametrize("recipe", [sac, dqn])
def test_off_policy_agents_have_probabilities_too(recipe):
    shape = {"layer_norm": False, "duelling": True} if recipe is dqn else {}
    policy = Policy(
        TensorDictAgent(recipe.make_policy, Spaces(VECTOR, Discrete(3), masked=True), hidden=(), **shape)
    )
    chances = policy.probabilities([0, 1, 0], [False, True, True])
    assert (chances[0], chances.sum()) == (0, pytest.approx(1))
    assert chances.argmax() == policy.act([0, 1, 0], [False, True, True])


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        ([0, np.nan, 0], "NaN"),
        ([0, 1e300, 0], "infinite"),
        ([0], "shape"),
        ([[0, 0, 0]], "shape"),
        (None, "shape"),
    ],
)
def test_a_bad_observation_raises_and_moves_no_state(seen, message):
    policy, fresh = (policy_for(actions=VECTOR, core="gru") for _ in range(2))
    for call in (policy.act, policy.value, policy.probabilities, lambda one: policy.act_batch([one, one])):
        with pytest.raises(toolkit.InputError, match=message):
            call(seen)
    assert policy.act([1, 0, 0]).tolist() == fresh.act([1, 0, 0]).tolist()
    with pytest.raises(toolkit.InputError, match="in row 1 is NaN"):
        policy.act_batch([[0, 0, 0], [0, np.nan, 0]])


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_can_give_the_value_and_the_probabilities(cli, tmp_path, suffix):
    own = {
        "env": Everything,
        "ignore_keys": ["note"],
        "critic_keys": ["secret"],
        "core": "gru",
        "sequence": 4,
    }
    policy = ppo.train(small_config(**own, frames=32, out=tmp_path / "run")).policy
    status, output, errors = cli(f"export run --to policy.{suffix} --with value probabilities")
    assert (status, "probabilities" in output, "observation/secret" in output) == (0, True, True), errors
    if suffix == "pt2":
        seen, info = Everything().reset(seed=0)
        inputs = {"observation/image": seen["image"], "observation/secret": seen["secret"]}
        inputs |= {
            "observation/state/vector": seen["state"]["vector"],
            "action_mask": info["action_mask"] > 0,
        }
        inputs = {key: torch.tensor(value)[None] for key, value in inputs.items()} | {
            "state": torch.zeros(1, 64)
        }
        got = torch.export.load(tmp_path / "policy.pt2").module()(inputs)
        assert got["value"].tolist() == pytest.approx([policy.value(seen)], abs=1e-5)
        assert got["probabilities"][0].tolist() == pytest.approx(
            policy.probabilities(seen, info["action_mask"]), abs=1e-5
        )


def test_an_output_that_a_policy_lacks_is_refused(cli, tmp_path):
    options = {"frames": 16, "warm_up": 8, "hidden": (4,), "eval_episodes": 1, "replay_size": 99}
    sac.train(sac.Config(env=Forbidden, **options, out=tmp_path / "run"))
    status, _, errors = cli("export run --to policy.pt2 --with value")
    assert (status, "no critic" in errors, (tmp_path / "policy.pt2").exists()) == (2, True, False)
