"""Each off-policy recipe's loss on one step, with networks whose outputs are set by hand."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict

from tests.helpers import last_checkpoint
from tests.tiny_envs import Counter
from toolkit.models import Spaces, TensorDictAgent
from toolkit.recipes import csac, dqn, sac, td3

ROWS = 4000


def made(recipe, actions, masked=False, **settings):
    config = recipe.Config(preset="none", hidden=(), **settings)
    shape = {"layer_norm": False, "duelling": config.duelling} if recipe is dqn else {}
    spaces = Spaces(Box(-1, 1, (1,)), actions, masked=masked)
    loss = recipe.make_loss(TensorDictAgent(recipe.make_policy, spaces, hidden=(), **shape), config)
    loss.make_value_estimator(gamma=0.5)
    recipe.SoftUpdate(loss, tau=0.1)
    torch.manual_seed(0)
    return loss


def set_outputs(parameters, bias, weight=0.0):
    for key, tensor in parameters.items(True, True):
        if key[-1] in ("weight", "bias"):
            tensor.data.copy_(torch.tensor(bias if key[-1] == "bias" else weight))


def step(action, terminated=False, rows=1, steps=None, mask=None):
    """It pays 1, and its episode is over either way."""
    after = {"observation": [0.0], "reward": [1.0], "terminated": [terminated], "done": [True]}
    entries = {"observation": [0.0], "action": action} | ({"steps_to_next_obs": [steps]} if steps else {})
    if mask:
        entries["action_mask"], after["action_mask"] = [True] * len(mask), mask
    sides = [{key: torch.tensor(value) for key, value in side.items()} for side in (entries, after)]
    return TensorDict(sides[0] | {"next": sides[1]}).expand(rows).clone()


ENDINGS = pytest.mark.parametrize(
    ("ending", "discount"), [({}, 0.5), ({"terminated": True}, 0), ({"steps": 3}, 0.125)], ids=str
)


@ENDINGS
@pytest.mark.parametrize(
    ("double", "mask", "later"), [(True, None, 20), (False, None, 30), (True, [1, 0, 0], 10)]
)
def test_dqn(ending, discount, double, mask, later):
    loss = made(dqn, Discrete(3), bool(mask), double=double, duelling=False)
    set_outputs(loss.value_network_params, [-2.0, 5, 0])
    set_outputs(loss.target_value_network_params, [10.0, 20, 30])
    error = 1 + discount * later + 2
    assert loss(step(0, mask=mask and list(map(bool, mask)), **ending))["loss"].item() == error**2


def test_duelling_adds_the_value_to_centred_advantages():
    assert dqn.Duelling()(torch.tensor([10.0, 1, 2, 6])).tolist() == [8, 9, 13]


@ENDINGS
def test_td3_takes_the_lower_target_critic_at_the_target_actors_action(ending, discount):
    loss = made(td3, Box(10, 30, (1,)), target_noise=0)
    set_outputs(loss.target_actor_network_params, [math.atanh(0.5)])  # 25
    set_outputs(loss.target_qvalue_network_params, [[7.0], [4]], [[[0, 4.0]]])  # 9 and 6 there
    set_outputs(loss.qvalue_network_params, [[0.0], [-1]])
    target = 1 + discount * 6
    assert loss.value_loss(step([20.0], **ending))[0].item() == pytest.approx(target**2 + (target + 1) ** 2)


def test_td3s_target_noise_follows_the_bounds():
    loss = made(td3, Box(100, 300, (1,)), target_noise_clip=0.7)
    set_outputs(loss.target_actor_network_params, [0.0])
    set_outputs(loss.target_qvalue_network_params, [0.0], [[[0, 1.0]]])  # the action, in [-1, 1]
    noise = loss.value_loss(step([200.0], rows=ROWS))[1]["next_state_value"]
    assert noise.std().item() == pytest.approx(0.2, abs=0.01)
    assert noise.abs().max().item() <= 0.7 + 1e-6


@ENDINGS
def test_sac_adds_the_entropy_to_the_lower_target_critic(ending, discount):
    loss = made(sac, Box(10, 30, (1,)), temperature=2)
    set_outputs(loss.actor_network_params, [0.0, math.log(0.01)])  # nearly a Gaussian with a spread of 0.1
    set_outputs(loss.target_qvalue_network_params, [[17.0], [14]])
    set_outputs(loss.qvalue_network_params, [0.0])
    entropy = 0.5 * math.log(2 * math.pi * math.e * 0.1**2)
    terms = loss(batch := step([20.0], rows=ROWS, **ending))
    assert batch["td_error"].mean().item() == pytest.approx(1 + discount * (14 + 2 * entropy), abs=0.05)
    assert terms["loss_qvalue"].item() == pytest.approx(2 * batch["td_error"].square().mean().item())
    assert loss.target_entropy.item() == pytest.approx(-1 + math.log(10))


@ENDINGS
def test_tqc_drops_the_highest_of_all_critics_quantiles(ending, discount):
    loss = made(sac, Box(-1, 1, (1,)), temperature=1e-9, quantiles=3, drop=1)
    set_outputs(loss.target_qvalue_network_params, [[1.0, 8, 9], [4, 2, 3]])
    expected = [1 + discount * later for later in (1, 2, 3, 4)]
    assert loss.compute_target(step([0.0], **ending)).flatten().tolist() == pytest.approx(expected)


@ENDINGS
def test_discrete_sac_averages_over_the_legal_actions(ending, discount):
    loss = made(sac, Discrete(3), masked=True, temperature=2)
    set_outputs(loss.actor_network_params, [0.0])
    set_outputs(loss.target_qvalue_network_params, [[4.0, 9, 99], [5, 6, 99]])
    set_outputs(loss.qvalue_network_params, [0.0])
    target = 1 + discount * ((4 + 6) / 2 + 2 * math.log(2))
    terms = loss(step(1, mask=[True, True, False], **ending))
    assert terms["loss_qvalue"].item() == pytest.approx(2 * target**2)


def categorical(actions, actor, targets, masked=False, **settings):
    """Its atoms are the whole numbers from -5 to 5. Each target critic is sure of one for each action."""
    config = csac.Config(preset="none", critic_hidden=(), atoms=11, gamma=0.5, **settings)
    agent = TensorDictAgent(csac.make_policy, Spaces(Box(-1, 1, (1,)), actions, masked=masked), hidden=())
    loss = csac.CategoricalSACLoss(agent, config)
    set_outputs(TensorDict.from_module(loss.actor), actor)
    set_outputs(TensorDict.from_module(loss.critics), [0.0])
    for critic, values in zip(loss.targets, targets, strict=True):
        odds = [99.0 * (atom == value) for value in values for atom in range(-5, 6)]
        set_outputs(TensorDict.from_module(critic), odds)
    torch.manual_seed(0)
    return loss


@pytest.mark.parametrize(
    ("lower", "ending", "expected"),
    [
        (3, {}, {2: 0.5, 3: 0.5}),
        (3, {"terminated": True}, {1: 1}),
        (-2, {"steps": 3}, {0: 0.25, 1: 0.75}),
        (4, {}, {3: 1}),
    ],
)
def test_csac_shares_the_lower_critics_moved_return_between_two_atoms(lower, ending, expected):
    loss = categorical(Box(10, 30, (1,)), [0.0, 0], [[5], [lower]], temperature=1e-9)
    target = loss.target(step([20.0], **ending))[0].tolist()
    assert target == pytest.approx([expected.get(atom, 0) for atom in range(-5, 6)], abs=1e-5)
    cross_entropy, error = loss.value_loss(step([20.0], **ending))  # the critics give each atom 1/11
    mean = sum(atom * chance for atom, chance in expected.items())
    assert (cross_entropy.item(), error.item()) == pytest.approx((2 * math.log(11), mean), abs=1e-4)


@pytest.mark.parametrize(("reward", "atom"), [(99, -1), (-99, 0)])
def test_csac_gives_a_return_beyond_its_atoms_to_the_nearest(reward, atom):
    batch = step([0.0])
    batch["next", "reward"].fill_(reward)
    assert categorical(Box(-1, 1, (1,)), [0.0, 0], [[0], [0]]).target(batch)[0, atom] == pytest.approx(1)


def test_csac_measures_entropy_with_actions_in_plus_or_minus_1():
    loss = categorical(Box(100, 900, (1,)), [0.0, math.log(0.01)], [[4], [2]], temperature=0.5)
    entropy, batch = 0.5 * math.log(2 * math.pi * math.e * 0.01**2), step([500.0], rows=ROWS)
    mean = (loss.target(batch) * loss.support).sum(-1).mean().item()
    assert mean == pytest.approx(1 + 0.5 * (2 + 0.5 * entropy), abs=0.02)
    terms = loss(batch)
    assert terms["loss_actor"].item() == pytest.approx(-0.5 * entropy, abs=0.03)
    assert terms["loss_alpha"].item() == pytest.approx(math.log(0.5) * (entropy + 0.5), abs=0.05)


def test_discrete_csac_averages_the_lower_critic_of_each_legal_action():
    loss = categorical(Discrete(3), [0.0], [[-4, 3, 5], [2, 1, 5]], masked=True, temperature=2)
    mean = (loss.target(step(1, mask=[True, True, False])) * loss.support).sum().item()
    assert mean == pytest.approx(1 + 0.5 * ((-4 + 1) / 2 + 2 * math.log(2)), abs=1e-4)


@pytest.mark.parametrize("recipe", [sac, td3, dqn])
def test_priorities_are_absolute_errors(recipe, tmp_path):
    """With gamma 0, no learning and a reward near 100, every error is near 100."""

    class Rich(Counter):
        def step(self, action):
            shown, _, *rest = super().step(action)
            return shown, 100.0, *rest

    actions = Discrete(2) if recipe is dqn else Box(-1, 1, (1,))
    options = {
        "hidden": (4,),
        "frames": 32,
        "warm_up": 0,
        "minibatch": 8,
        "replay_ratio": 2,
        "eval_episodes": 1,
    }
    recipe.train(
        recipe.Config(
            env=lambda: Rich(actions=actions),
            gamma=0,
            lr=0,
            priority=1,
            normalize_rewards=False,
            out=tmp_path,
            **options,
        )
    )
    assert last_checkpoint(tmp_path)["tracked"]["replay"]["highest"] == pytest.approx(100, abs=5)
