"""DQN, double and duelling: off-policy learning of action values, for discrete actions.

python recipes/dqn.py --env CartPole-v1
"""

from dataclasses import dataclass
from typing import Any, Literal

from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate

from toolkit import InputError
from toolkit.collect import make_collector
from toolkit.config import QLearningConfig, setting, share_of_frames
from toolkit.learn import Replay, Update, add_features, make_optimizer
from toolkit.models import EpsilonGreedy, Spaces, TensorDictAgent, perceptron
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(QLearningConfig):
    recipe = "dqn"
    without = {"eval_sample": "the policy is deterministic", "burn_in": "its critic is its policy"}

    steps: int = 32
    hidden: tuple[int, ...] = (128, 128)
    layer_norm: bool = True
    replay_size: int = 100_000
    replay_ratio: float = 64.0
    minibatch: int = 128
    n_step: int = 5
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = setting(
        "linear", "linear falls to 0 at --frames.", before="constant"
    )
    max_grad_norm: float = 10.0
    double: bool = setting(True, "The target network values the action that the trained one picks.")
    duelling: bool = setting(True, "Learn a state's value apart from its actions' advantages.")
    target_every: int = setting(
        128, "Frames between updates of the target network.", least=1, search="32:2048:log"
    )
    tau: float = setting(1.0, "How far the target network then moves; 1 copies.", above=0, most=1)
    epsilon: float = setting(
        0.03, "The chance of a random action, in the end.", least=0, most=1, search="0.005:0.2:log"
    )
    epsilon_frames: int = setting(
        share_of_frames(0.2), "Frames over which that chance falls from 1, unless --init-from.", least=1
    )
    value_loss: Literal["l2", "smooth-l1"] = setting(
        "l2", "smooth-l1 plays down rare large rewards and penalties.", before="smooth-l1"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_keys:
            raise InputError("dqn acts with its critic, which must see all. Leave out --critic-keys.")


class Duelling(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        value, advantages = outputs[..., :1], outputs[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)


def make_policy(
    spaces: Spaces, hidden: tuple[int, ...], layer_norm: bool, duelling: bool, **layers: Any
) -> TensorDictSequential:
    outputs, last = (spaces.options + 1, [Duelling()]) if duelling else (spaces.options, [])
    return TensorDictSequential(
        perceptron(spaces, hidden, outputs, ["action_value"], *last, layer_norm=layer_norm, **layers),
        QValueModule(
            "categorical",
            action_mask_key="action_mask" if spaces.masked else None,
            out_keys=["action", "action_value", "state_value"],
        ),
    )


def make_loss(agent: TensorDictAgent, config: Config) -> DQNLoss:
    error = config.value_loss.replace("-", "_")
    loss = DQNLoss(agent.policy, double_dqn=config.double, loss_function=error, action_space="categorical")
    loss.set_keys(value="state_value")
    return loss


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        shape = {"hidden": config.hidden, "layer_norm": config.layer_norm, "duelling": config.duelling}
        agent = run.make_agent(make_policy, **shape, activation=config.activation)
        loss = make_loss(agent, config)
        loss.make_value_estimator(gamma=config.gamma, device=run.device)
        targets = SoftUpdate(loss, tau=config.tau)
        optimizer = make_optimizer(agent.parameters(), config)

        def step(batch: TensorDict) -> dict[str, Tensor]:
            loss_qvalue = loss(add_features(agent, batch, config.n_step))["loss"]
            update.backward(loss_qvalue)
            optimizer.step()
            batch["td_error"] = batch["td_error"].sqrt()  # the loss gives its square
            return {"loss_qvalue": loss_qvalue}

        update = Update(step, config, optimizers=[optimizer], ranks=run.ranks)
        replay, random = Replay(agent, config, run.env, run.ranks), EpsilonGreedy(agent.spaces)
        first_epsilon = config.epsilon if config.init_from else 1.0
        random.epsilon.fill_(first_epsilon)
        explorer = agent.exploring(random)
        collector = make_collector(run.env, explorer, config, run.ranks, random_frames=config.random_frames)
        run.track(model=agent, learner=update, loss=loss, replay=replay, exploration=random)

        for batch in run.batches(collector, to_device=False):
            replay.extend(batch)
            frames = run.frames + batch.numel() * run.ranks.size
            if frames // config.target_every > run.frames // config.target_every:
                targets.step()
            run.log(lr=optimizer.schedule(run.progress))
            for samples in replay.samples(config.minibatch):
                run.log(update(samples, config.minibatch))
            fallen = min(1, frames / config.epsilon_frames)
            random.epsilon.fill_(first_epsilon - (first_epsilon - config.epsilon) * fallen)
            q_value = agent.unscale_value(batch["state_value"].mean())
            run.log(replay_frames=replay.frames, epsilon=random.epsilon, q_value=q_value)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
