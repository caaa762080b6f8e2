"""REINFORCE: each process plays whole episodes and computes a gradient, and the gradients are averaged.

python recipes/reinforce.py --ranks 4
"""

from dataclasses import dataclass
from typing import Literal

import torch
from tensordict import TensorDict
from torchrl.objectives import A2CLoss

from toolkit.collect import CollectorConfig, CollectorName, episode_collector
from toolkit.config import Activation, Env, setting
from toolkit.learn import Learner, returns_to_go
from toolkit.models import ActorCritic
from toolkit.parallel import Ranks
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(CollectorConfig):
    recipe = "reinforce"
    critic = False
    without = {
        "steps": "batches are whole episodes",
        **dict.fromkeys(("burn_in", "critic_gain"), "it has no critic"),
    }

    env: Env = "CartPole-v0"
    frames: int = 2_000_000
    ranks: int = setting(4, "Learner processes.", least=1, most=1024, changeable=True)
    envs: int = setting(10, "Episodes that each rank plays for one update.", least=1, most=1_000_000)
    collector: CollectorName = "inline"
    stop_at: float | None = setting(
        None, "Stop when the return reaches this. By default the env's threshold.", changeable=True
    )
    stop_on: Literal["recent", "running", "eval"] = setting(
        "running", "The return that --stop-at reads.", changeable=True, ignored=lambda *_: False
    )
    hidden: tuple[int, ...] = (10,)
    activation: tuple[Activation, ...] = ("relu",)
    lr: float = setting(1e-2, "Learning rate.", least=0, search="1e-3:0.1:log")
    optimizer_eps: float = 1e-8
    max_grad_norm: float = 0.0
    eval_every: int = 200_000
    save_every: int = 200_000


def advantages(rewards: torch.Tensor, gamma: float, ranks: Ranks) -> torch.Tensor:
    """Each return-to-go, less the mean at that step of all other episodes on all ranks.

    `rewards` is (episodes, steps, 1), and zero after an episode's end, so an ended episode counts as zero.
    """
    episodes, steps, _ = rewards.shape
    returns = returns_to_go(rewards, torch.zeros_like(rewards, dtype=torch.bool), gamma)
    longest = max(ranks.gather(steps))
    totals = ranks.sum(torch.nn.functional.pad(returns.sum(0), (0, 0, 0, longest - steps)))[:steps]
    return returns - (totals - returns) / max(1, episodes * ranks.size - 1)


def mean_gradient(
    model: ActorCritic, learner: Learner, batch: TensorDict, gamma: float, ranks: Ranks
) -> tuple[torch.Tensor, dict[str, float]]:
    """The gradient of the loss, summed over steps and divided by the number of episodes on all ranks."""
    batch["advantage"] = advantages(model.scale_rewards(batch["next", "reward"]), gamma, ranks)
    gradient, metrics = learner.gradient(batch)
    per_episode = {name: value / len(batch) for name, value in metrics.items() if name.startswith("loss")}
    return ranks.mean(gradient / len(batch)), metrics | per_episode


def make_learner(model: ActorCritic, config: Config) -> Learner:
    # With given advantages and no critic term, A2C's loss is REINFORCE's. It leaves out the padding.
    loss = A2CLoss(
        model.actor,
        model.critic,
        entropy_coeff=config.entropy,
        critic_coeff=None,
        reduction="sum",
        functional=False,
    )
    return Learner(model, loss, config)


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        model = run.make_model()
        learner = make_learner(model, config)
        collector = episode_collector(run.env, model, config, run.ranks)
        run.track(model=model, learner=learner)

        for batch in run.batches(collector, stop_at=run.env.reward_threshold, first_return=10.0):
            lr = learner.schedule(run.progress)
            gradient, metrics = mean_gradient(model, learner, batch, config.gamma, run.ranks)
            run.log(metrics | learner.apply(gradient), lr=lr)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
