"""Stock TorchRL actors and losses, with a batch for each."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, Categorical
from torchrl.modules import (
    MLP,
    Actor,
    DistributionalQValueActor,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

BOX = Bounded(-2, 2, (2,))


def gaussian(distribution=TanhNormal, width=3, actions=2, **options):
    body = nn.Sequential(MLP(width, 2 * actions, num_cells=[5]), NormalParamExtractor())
    module = TensorDictModule(body, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=distribution, return_log_prob=True, **options
    )


def categorical(distribution=torch.distributions.Categorical, width=3, actions=4):
    module = TensorDictModule(MLP(width, actions, num_cells=[5]), ["observation"], ["logits"])
    return ProbabilisticActor(module, ["logits"], distribution_class=distribution, return_log_prob=True)


def value(width=3):
    return ValueOperator(MLP(width, 1, num_cells=[5]), ["observation"])


def q_value(**options):
    return ValueOperator(MLP(5, 1, num_cells=[5], **options), ["observation", "action"])


def q_table():
    return QValueActor(MLP(3, 4, num_cells=[5]), spec=Categorical(4))


def q_distribution():
    support, network = torch.linspace(-2, 2, 5), MLP(3, (5, 4), num_cells=[5])
    return DistributionalQValueActor(network, support, spec=Categorical(4), action_space="categorical")


LOSSES = {
    "droq": lambda: objectives.SACLoss(gaussian(spec=BOX), q_value(dropout=0.1)),
    "redq": lambda: objectives.REDQLoss(gaussian(spec=BOX), q_value()),
    "c51": lambda: objectives.DistributionalDQNLoss(q_distribution(), gamma=0.9),
    "sac": lambda: objectives.SACLoss(gaussian(spec=BOX), [q_value(), q_value()]),
    "td3": lambda: objectives.TD3Loss(
        Actor(MLP(3, 2, num_cells=[5])), [q_value(), q_value()], action_spec=BOX
    ),
    "ddpg": lambda: objectives.DDPGLoss(Actor(MLP(3, 2, num_cells=[5])), q_value()),
    "dqn": lambda: objectives.DQNLoss(q_table(), double_dqn=True, action_space="categorical"),
    "ppo": lambda: objectives.ClipPPOLoss(categorical(), value()),
    "ppo-tanh": lambda: objectives.ClipPPOLoss(gaussian(), value()),
    "a2c": lambda: objectives.A2CLoss(categorical(), value()),
}


def random_batch(name, rows=8):
    is_discrete = name in ("dqn", "c51", "ppo", "a2c")
    ended = torch.rand(rows, 1) < 0.3
    after = {"observation": torch.randn(rows, 3), "reward": torch.randn(rows, 1), "done": ended}
    columns = {
        "observation": torch.randn(rows, 3),
        "action": torch.randint(4, (rows,)) if is_discrete else torch.rand(rows, 2) - 0.5,
        "action_log_prob": -torch.rand(rows),
        "advantage": torch.randn(rows, 1),
        "value_target": torch.randn(rows, 1),
        "next": after | {"terminated": ended.clone()},
    }
    return TensorDict(columns, [rows])
