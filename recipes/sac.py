"""SAC: an off-policy actor-critic for continuous actions, from stock TorchRL parts.

python recipes/sac.py --env Pendulum-v1
"""

from dataclasses import dataclass

from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.optim import Adam
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import SACLoss, SoftUpdate

from toolkit.collect import make_collector
from toolkit.config import Env, setting
from toolkit.learn import OffPolicyConfig, ReplayMemory, Update
from toolkit.models import Features, Spaces
from toolkit.run import Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(OffPolicyConfig):
    recipe = "sac"

    env: Env = "Pendulum-v1"
    ranks: int = setting(1, "Learner processes, one for each GPU.", least=1, most=1024, changeable=True)
    hidden: tuple[int, ...] = setting((256, 256), "Widths of the hidden layers.", least=1, most=65_536)
    tau: float = setting(0.005, "How fast the target critics follow.", above=0, most=1)
    temperature: float = setting(1.0, "First weight of the entropy bonus, which is then learned.", above=0)
    target_entropy: float = setting(-1.0, "What the temperature aims for, for each action in [-1, 1].")


def make_policy(spaces: Spaces, hidden: tuple[int, ...]) -> ProbabilisticActor:
    bounds, features = spaces.bounds, Features(spaces)
    layers = MLP(features.width, 2 * spaces.continuous, num_cells=hidden, activation_class=nn.ReLU)
    body = TensorDictSequential(
        TensorDictModule(features, spaces.keys, ["features"]),
        TensorDictModule(nn.Sequential(layers, NormalParamExtractor()), ["features"], ["loc", "scale"]),
        selected_out_keys=["loc", "scale"],
    )
    return ProbabilisticActor(
        body,
        ["loc", "scale"],
        spec=spaces.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
    )


def make_critic(spaces: Spaces, hidden: tuple[int, ...]) -> TensorDictSequential:
    features = Features(spaces, with_action=True)
    layers = MLP(features.width, 1, num_cells=hidden, activation_class=nn.ReLU)
    return TensorDictSequential(
        TensorDictModule(features, [*spaces.keys, "action"], ["features"]),
        TensorDictModule(layers, ["features"], ["state_action_value"]),
    )


def train(config: Config) -> Result:
    with Run(config, train) as run:
        agent = run.make_agent(make_policy, hidden=config.hidden)
        low, high = agent.spaces.bounds.values()
        loss = SACLoss(
            agent.policy,
            # Given one critic, the loss would copy it and draw all its weights anew.
            [make_critic(agent.spaces, config.hidden).to(run.device) for _ in range(2)],
            loss_function="l2",
            alpha_init=config.temperature,
            target_entropy=float((config.target_entropy + ((high - low) / 2).log()).sum()),
        )
        loss.make_value_estimator(gamma=config.gamma)
        targets = SoftUpdate(loss, tau=config.tau)
        optimizer = Adam(loss.parameters(), config.lr)

        def step(batch: TensorDict) -> TensorDict:
            terms = loss(batch)  # each term's gradient reaches only its own network
            update.backward(terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"])
            optimizer.step()
            targets.step()
            return terms

        update = Update(step, config, optimizers=[optimizer], ranks=run.ranks)
        replay = ReplayMemory(agent, config.replay_size, steps=1, ranks=run.ranks)
        collector = make_collector(run.env, agent, config, run.ranks, random_frames=config.warm_up)
        run.track(model=agent, learner=update, loss=loss, replay=replay)

        for batch in run.batches(collector):
            replay.extend(batch.flatten())
            if run.frames >= config.warm_up:
                for sample in replay.samples(config.replay_ratio * batch.numel(), config.minibatch):
                    run.log(update(sample))
            run.log(replay_frames=replay.frames)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
