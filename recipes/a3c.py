"""A3C: workers update one shared model without a lock. By default, for target-driven visual navigation.

python recipes/a3c.py --scenes data/ --targets bathroom_02:26,37
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from torchrl.objectives import A2CLoss
from torchrl.objectives.value import GAE

from toolkit.collect import WorkerConfig
from toolkit.config import CriticSettings, Env, Optimizer, setting
from toolkit.learn import Learner, add_values, explained_variance
from toolkit.models import ActorCritic
from toolkit.run import EachBatch, Hogwild, HogwildWorker, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(WorkerConfig, CriticSettings):
    recipe = "a3c"
    without = dict.fromkeys(("ranks", "collector"), "each of its --workers both collects and learns")

    env: Env = "toolkit/Navigation-v0"
    envs: int = setting(16, "Envs in all, dealt out to the workers.", least=1, most=1_000_000)
    steps: int = 20
    device: str = "cpu"
    optimizer: Optimizer = "rmsprop"
    lr: float = 7e-4
    lr_schedule: Literal["constant", "linear"] = "linear"
    entropy: float = 0.01
    log_every: int = 5_000
    gae_lambda: float = setting(
        0.95, "0 trusts the critic; 1 trusts the rewards.", least=0, most=1, search="0.7:1"
    )
    reduction: Literal["mean", "sum"] = setting("mean", "How the loss is joined over a rollout.")
    entropy_scales: tuple[float, ...] = setting(
        (), "--entropy is multiplied by these, spread evenly over the run and joined by lines.", least=0
    )
    shared_optimizer: bool = setting(
        True,
        "One set of optimiser statistics for all workers.",
        ignored=lambda config, run: (
            (config.workers == 1 or config.optimizer == "sgd") and "there are none to share"
        ),
    )


def make_learner(model: ActorCritic, config: Config) -> tuple[Learner, A2CLoss]:
    loss = A2CLoss(
        model.actor,
        model.critic,
        entropy_coeff=config.entropy,
        critic_coeff=config.value_weight,
        loss_critic_type="l2",
        reduction=config.reduction,
        functional=False,
    )
    # Halved, because the gradient and the step compile separately.
    return Learner(model, loss, config, updates=config.frames // (config.envs * config.steps) // 2), loss


def work(worker: HogwildWorker, config: Config) -> None:
    """Runs in each worker process."""
    advantage = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None)
    learner, loss = make_learner(worker.model, config)
    scales = config.entropy_scales or (1,)
    for batch in worker.batches(learner):  # each is played with a fresh copy of the shared weights
        is_burning_in = worker.frames < config.burn_in * config.envs * config.steps
        lr = learner.schedule(worker.progress, critic_only=is_burning_in)
        scale = np.interp(worker.progress, np.linspace(0, 1, len(scales)), scales)
        loss.entropy_coeff.fill_(config.entropy * scale)
        batch = advantage(add_values(worker.model, batch))
        gradient, metrics = learner.gradient(batch)
        metrics |= learner.apply(gradient)  # clips it, and steps the shared weights
        worker.log(metrics, lr=lr, explained_variance=explained_variance(batch))


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, each_batch=each_batch) as run:
        model = run.make_model()
        learner, _ = make_learner(model, config)
        workers = Hogwild(run.env, model, learner, config, work, config.shared_optimizer)
        run.track(model=model, learner=learner)

        for _ in run.batches(workers):
            workers.update_weights()  # takes the snapshot that the run evaluates and saves
    return run.result


if __name__ == "__main__":
    main(Config, train)
