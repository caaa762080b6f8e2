"""Multi-agent PPO from TorchRL's own parts, composed as its tutorial shows."""

import functools

import torch
from mpe2 import simple_spread_v3
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.envs import ParallelEnv, PettingZooWrapper, SerialEnv
from torchrl.modules import IndependentNormal, MultiAgentMLP, ProbabilisticActor
from torchrl.objectives import MAPPOLoss

from tests.bench.sides.stock import learn

AGENTS, OBSERVED, ACTIONS = 3, 18, 5
OBSERVATION, ACTION, VALUE = (("agent", name) for name in ("observation", "action", "state_value"))


def make_env():
    env = simple_spread_v3.parallel_env(continuous_actions=True)
    step = env.step  # the env would otherwise print a warning for each Gaussian sample that it clips
    env.step = lambda actions: step({agent: action.clip(0, 1) for agent, action in actions.items()})
    return PettingZooWrapper(env)


def make_networks():
    def tower(outputs, centralized):
        return MultiAgentMLP(
            OBSERVED, outputs, AGENTS, centralized=centralized, share_params=True, num_cells=[64, 64]
        )

    keys = [("agent", "loc"), ("agent", "scale")]
    body = nn.Sequential(tower(ACTIONS, centralized=False), AddStateIndependentNormalScale(ACTIONS))
    actor = ProbabilisticActor(
        TensorDictModule(body, [OBSERVATION], keys),
        keys,
        [ACTION],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    return actor, TensorDictModule(tower(1, centralized=True), [OBSERVATION], [VALUE])


def train(work, batches, workers=0, parallel=False):
    torch.set_num_threads(1)
    actor, critic = make_networks()
    maker = functools.partial(SerialEnv, work.envs // max(1, workers), make_env)
    if workers:
        collector = MultiAsyncCollector([maker] * workers, actor, frames_per_batch=work.batch)
    else:
        envs = ParallelEnv(work.envs, make_env, mp_start_method="fork") if parallel else maker()
        collector = Collector(envs, actor, frames_per_batch=work.batch)
    loss = MAPPOLoss(actor, critic, entropy_coeff=0.0, critic_coeff=0.5, loss_critic_type="l2")
    ends_of = {name: ("agent", name) for name in ("reward", "done", "terminated")}
    loss.set_keys(action=ACTION, value=VALUE, **ends_of)
    loss.make_value_estimator(gamma=0.99, lmbda=0.95)
    weights = {"params": loss.critic_network_params, "target_params": loss.target_critic_network_params}
    return learn(work, batches, collector, loss, functools.partial(loss.value_estimator, **weights))
