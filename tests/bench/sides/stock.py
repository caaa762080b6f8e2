"""PPO from TorchRL's own parts, composed as its documentation shows."""

import functools
import itertools
import time

import gymnasium
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE


def make_envs(work):
    envs = gymnasium.make_vec(work.env, work.envs, "sync", {"autoreset_mode": "SameStep"})
    return GymWrapper(envs, categorical_action_encoding=True)


def make_networks(work):
    env = gymnasium.make(work.env)

    def tower(outputs):
        return MLP(env.observation_space.shape[0], outputs, num_cells=[64, 64], activation_class=nn.Tanh)

    if isinstance(env.action_space, gymnasium.spaces.Discrete):
        network, keys, distribution = (
            tower(int(env.action_space.n)),
            ["logits"],
            torch.distributions.Categorical,
        )
    else:
        [width] = env.action_space.shape
        network = nn.Sequential(tower(width), AddStateIndependentNormalScale(width))
        keys, distribution = ["loc", "scale"], IndependentNormal
    module = TensorDictModule(network, ["observation"], keys)
    actor = ProbabilisticActor(module, keys, distribution_class=distribution, return_log_prob=True)
    return actor, ValueOperator(tower(1))


def train(work, batches, worker=False):
    torch.set_num_threads(1)
    actor, critic = make_networks(work)
    maker = functools.partial(make_envs, work)
    collector = (MultiAsyncCollector if worker else Collector)(
        [maker] if worker else maker, actor, frames_per_batch=work.batch
    )
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.0, critic_coeff=0.5, loss_critic_type="l2")
    return learn(work, batches, collector, loss, advantage)


def learn(work, batches, collector, loss, advantage):
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4, eps=1e-5)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(work.batch), sampler=SamplerWithoutReplacement(), batch_size=work.minibatch
    )
    ends = []
    for batch in itertools.islice(collector, batches):
        with torch.no_grad():
            buffer.extend(advantage(batch).flatten())
        for _ in range(work.epochs):
            for minibatch in buffer:
                terms = loss(minibatch)
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        collector.update_policy_weights_()
        ends.append(time.time())
    collector.shutdown()
    return {"ends": ends}
