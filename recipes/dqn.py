"""DQN, double and duelling: off-policy learning of action values, for discrete actions.

python recipes/dqn.py --env CartPole-v1
"""

from dataclasses import dataclass
from typing import Literal

from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torch.optim import Adam
from torchrl.modules import QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate

from toolkit.collect import make_collector
from toolkit.config import setting
from toolkit.learn import OffPolicyConfig, Replay, Update
from toolkit.models import EpsilonGreedy, Spaces, TensorDictAgent, perceptron
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(OffPolicyConfig):
    recipe = "dqn"

    replay_size: int = 100_000
    replay_ratio: float = 32.0
    minibatch: int = 64
    eval_sample: bool = setting(
        False, "No effect.", changeable=True, ignored=lambda *_: "the policy is deterministic"
    )
    ranks: int = setting(1, "Learner processes, one for each GPU.", least=1, most=1024, changeable=True)
    hidden: tuple[int, ...] = setting((256, 256), "Widths of the hidden layers.", least=1, most=65_536)
    layer_norm: bool = setting(False, "Normalise the hidden layers.")
    double: bool = setting(True, "The target network values the action that the trained one picks.")
    duelling: bool = setting(True, "Learn a state's value apart from its actions' advantages.")
    target_every: int = setting(500, "Frames between updates of the target network.", least=1)
    tau: float = setting(1.0, "How far the target network then moves; 1 copies.", above=0, most=1)
    epsilon: float = setting(0.05, "The chance of a random action, in the end.", least=0, most=1)
    epsilon_frames: int = setting(
        50_000, "Frames over which that chance falls from 1, unless --init-from.", least=1
    )
    lr_end: float | None = setting(None, "Let the learning rate fall to this at --frames.", least=0)
    value_loss: Literal["l2", "smooth-l1"] = setting(
        "l2", "smooth-l1 plays down rare large rewards and penalties.", before="smooth-l1"
    )
    max_grad_norm: float = setting(10.0, "Clip the gradient to this norm; 0 does not clip.", least=0)


class Duelling(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        value, advantages = outputs[..., :1], outputs[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)


def make_policy(
    spaces: Spaces, hidden: tuple[int, ...], layer_norm: bool, duelling: bool
) -> TensorDictSequential:
    outputs, last = spaces.options + duelling, [Duelling()] * duelling
    return TensorDictSequential(
        perceptron(spaces, hidden, outputs, ["action_value"], *last, layer_norm=layer_norm),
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
        agent = run.make_agent(make_policy, **shape)
        loss = make_loss(agent, config)
        loss.make_value_estimator(gamma=config.gamma, device=run.device)
        targets = SoftUpdate(loss, tau=config.tau)
        optimizer = Adam(agent.parameters(), config.lr)

        def step(batch: TensorDict) -> dict[str, Tensor]:
            loss_qvalue = loss(batch)["loss"]
            update.backward(loss_qvalue)
            if config.max_grad_norm:
                nn.utils.clip_grad_norm_(agent.parameters(), config.max_grad_norm, foreach=False)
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
            if config.lr_end is not None:
                optimizer.param_groups[0]["lr"] = config.lr + (config.lr_end - config.lr) * run.progress
            for samples in replay.samples(config.minibatch):
                run.log(update(samples, config.minibatch))
            fallen = min(1, frames / config.epsilon_frames)
            random.epsilon.fill_(first_epsilon - (first_epsilon - config.epsilon) * fallen)
            run.log(replay_frames=replay.frames, epsilon=random.epsilon, q_value=batch["state_value"].mean())
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
