import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torchrl import modules
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from tests.collect.test_on_device import Ladders
from tests.helpers import small_config
from tests.learn import parts
from tests.tiny_envs import Counter, Everything, Match
from toolkit import InputError
from toolkit.collect import make_collector
from toolkit.envs import EnvSource
from toolkit.learn import Learner
from toolkit.models import Features, Policy, Spaces, TensorDictAgent
from toolkit.run import Run


def greedy_with_noise(spaces):
    values = modules.QValueActor(modules.MLP(1, 3, num_cells=[4]), spec=spaces.action_spec)
    return TensorDictSequential(values, modules.EGreedyModule(spaces.action_spec, eps_init=0.5))


def with_lasting_noise(spaces):
    actor = modules.Actor(nn.Linear(1, 2))
    return TensorDictSequential(actor, modules.OrnsteinUhlenbeckProcessModule(spaces.action_spec))


def recurrent(spaces):
    core = modules.GRUModule(input_size=1, hidden_size=4, in_key="observation", out_key="memory")
    return TensorDictSequential(core, modules.Actor(nn.Linear(4, 2), in_keys=["memory"]))


def beta(spaces):
    body = nn.Sequential(nn.LazyLinear(4), nn.Softplus())
    module = TensorDictModule(lambda x: x.chunk(2, -1), ["both"], ["concentration1", "concentration0"])
    head = TensorDictSequential(TensorDictModule(body, ["observation"], ["both"]), module)
    return modules.ProbabilisticActor(head, module.out_keys, distribution_class=distributions.Beta)


BOX = Box(-1, 1, (2,))
POLICIES = {
    "tanh": (BOX, lambda spaces: parts.gaussian(width=1), True),
    "normal": (BOX, lambda spaces: parts.gaussian(modules.IndependentNormal, width=1), True),
    "categorical": (Discrete(3, start=-1), lambda spaces: parts.categorical(width=1, actions=3), True),
    "one-hot": (Discrete(3), lambda spaces: parts.categorical(modules.OneHotCategorical, 1, 3), True),
    "epsilon": (Discrete(3), greedy_with_noise, True),
    "lasting noise": (BOX, with_lasting_noise, True),
    "recurrent": (BOX, recurrent, True),
    "beta": (BOX, beta, False),
}


def batches(make_policy, count=2, **settings):
    config = small_config(**settings)
    torch.manual_seed(0)
    source = EnvSource.from_settings(vars(config))
    agent = TensorDictAgent(make_policy, source.spaces)
    collector, found = make_collector(source, agent, config), []
    try:
        collector.start(0)
        for _ in range(count):
            found.append(collector.collect().batch)
            for parameter in agent.parameters():
                parameter.data += 0.1
            collector.update_weights()
    finally:
        collector.close()
    return agent, torch.cat(found, 1), collector


@pytest.mark.parametrize("name", POLICIES)
def test_traced_acting_equals_the_policy_itself_as_its_weights_change(name):
    actions, make_policy, is_traced = POLICIES[name]
    _, fast, collector = batches(make_policy, env=lambda: Counter(actions=actions), compile="auto")
    assert collector._worker._rollout._player.actor._graph.is_traced == is_traced
    _, plain, _ = batches(make_policy, env=lambda: Counter(actions=actions), compile="off")
    torch.testing.assert_close(fast.to_dict(), plain.to_dict())
    assert len(fast["action"].flatten(0, 1).unique(dim=0)) > 2


def test_a_batch_holds_what_the_policy_wrote_in_its_own_shapes():
    agent, batch, _ = batches(POLICIES["one-hot"][1], count=1, env=lambda: Counter(actions=Discrete(3)))
    assert batch["action"].shape == batch["logits"].shape == (4, 8, 3)
    expected = (batch["logits"].log_softmax(-1) * batch["action"]).sum(-1)
    torch.testing.assert_close(batch["action_log_prob"], expected)
    assert Policy(agent).act([0]) == agent.policy[0](torch.zeros(1)).argmax()


@pytest.mark.parametrize("collector", ["inline", "server"])
def test_recurrent_state_is_carried_and_is_zero_when_an_episode_begins(collector):
    _, batch, _ = batches(recurrent, 1, env=lambda: Counter(actions=BOX), collector=collector, workers=1)
    before, after = batch["recurrent_state"][0], batch["next", "recurrent_state"][0]
    assert [bool(state.any()) for state in before[:4]] == [False, True, True, False]
    assert torch.equal(before[1:3], after[:2])


def composite(spaces):
    features = Features(spaces)
    heads = TensorDictSequential(
        TensorDictModule(features, spaces.keys, ["features"]),
        TensorDictModule(nn.Linear(features.width, 3), ["features"], ["scores"]),
        TensorDictModule(
            lambda x, m: x.masked_fill(~m, -1e9), ["scores", "action_mask"], [("p", "pick", "logits")]
        ),
        TensorDictModule(nn.Linear(features.width, 1), ["features"], [("p", "push", "loc")]),
        TensorDictModule(torch.ones_like, [("p", "push", "loc")], [("p", "push", "scale")]),
    )
    kinds = {"pick": distributions.Categorical, "push": distributions.Normal}
    options = {"distribution_map": kinds, "name_map": {name: ("action", name) for name in kinds}}
    return modules.ProbabilisticActor(
        heads, {"params": "p"}, distribution_class=CompositeDistribution, distribution_kwargs=options
    )


def test_nested_observations_and_actions_have_nested_keys_and_the_mask_is_obeyed():
    _, batch, _ = batches(composite, env=Everything, ignore_keys=["note"])
    assert batch["next", "observation", "state", "vector"].shape == (4, 16, 2)
    assert batch["observation", "image"].dtype == torch.uint8
    assert batch["action", "pick"].unique().tolist() == [0, 1]
    assert batch["action", "push"].abs().max() > 1  # the env gets it clipped, and would have raised


def test_it_acts_on_the_device_under_the_envs_own_keys():
    def make_policy(spaces):
        body = TensorDictModule(
            nn.Linear(spaces.width, 2 * spaces.continuous or spaces.choices[0]), spaces.keys, ["x"]
        )
        return TensorDictSequential(body, TensorDictModule(lambda x: x[:, :1].tanh(), ["x"], ["action"]))

    agent, batch, _ = batches(make_policy, env=Ladders, collector="device")
    [key] = agent.spaces.keys
    assert key in Ladders(1, "cpu").observation_keys
    assert batch[key].shape[:2] == batch["next", key].shape[:2] == (4, 16)


def test_a_stock_actor_and_critic_learn_with_a_learner(tmp_path):
    config = small_config(env=Match, frames=640, lr=0.03, eval_episodes=10, out=tmp_path)
    with Run(config) as run:
        agent, critic = run.make_agent(lambda spaces: parts.categorical(width=1, actions=2)), parts.value(1)
        learner = Learner(agent, ClipPPOLoss(agent.policy, critic), config)
        advantage = GAE(gamma=0.9, lmbda=0.9, value_network=critic)
        collector = make_collector(run.env, agent, config)
        run.track(model=agent, learner=learner)
        for batch in run.batches(collector):
            with torch.no_grad():
                advantage(batch)
            learner.step(learner.samples(batch, 1), 16)
    assert run.result.evaluation["return_mean"] == 1


@pytest.mark.parametrize(
    ("spaces", "make_policy", "arguments", "message"),
    [
        ({}, lambda spaces: nn.Linear(1, 2), {}, "Wrap it in a TensorDictModule"),
        (
            {},
            lambda spaces: TensorDictModule(nn.Linear(1, 2), ["observation"], ["a"]),
            {},
            "must write 'action'",
        ),
        ({}, lambda spaces: modules.Actor(nn.Linear(1, 3)), {}, r"shape \(3,\), but the env takes 2"),
        (
            {},
            lambda spaces: modules.Actor(nn.Linear(1, 2), in_keys=["x"]),
            {},
            "observations are .'observation'",
        ),
        ({}, lambda spaces, kind: None, {"kind": nn.ReLU}, "arguments.kind holds a type"),
        ({"action_space": Discrete(3)}, lambda spaces: modules.Actor(nn.Linear(1, 1)), {}, "is continuous"),
        (
            {"action_space": Discrete(4), "masked": True},
            lambda spaces: parts.categorical(width=1),
            {},
            "mask",
        ),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_with_the_fix(spaces, make_policy, arguments, message):
    with pytest.raises(InputError, match=message):
        TensorDictAgent(make_policy, Spaces(Box(0, 1, (1,)), **{"action_space": BOX} | spaces), **arguments)


def test_the_specs_of_spaces():
    boxes = Spaces(Dict(a=Box(0, 1, (2, 3))), gymnasium.spaces.Tuple([Box(5, 35, (1,)), Box(-1, 0, (1, 2))]))
    assert (boxes.keys, boxes.width) == ([("observation", "a")], 6)
    assert {name: bound.tolist() for name, bound in boxes.bounds.items()} == {
        "low": [5, -1, -1],
        "high": [35, 0, 0],
    }
    assert boxes.action_spec.is_in(torch.tensor([35.0, -1, 0]))
    assert np.array_equal(Spaces(BOX, MultiDiscrete([5, 4])).action_spec.nvec, [5, 4])
