"""Recurrent A2C: one rank for each GPU, with their gradients averaged.

python recipes/a2c.py --ranks 2
torchrun --standalone --nproc-per-node 2 recipes/a2c.py
"""

from dataclasses import dataclass
from typing import Any, Literal

from tensordict import TensorDict
from torchrl.objectives import A2CLoss
from torchrl.objectives.value import GAE

from toolkit import InputError
from toolkit.collect import CollectorConfig, CollectorName, episode_collector, make_collector
from toolkit.config import CriticSettings, Env, setting
from toolkit.learn import Learner, add_values, explained_variance, gae_despite_lag, returns_to_go, standardize
from toolkit.models import ActorCritic
from toolkit.parallel import Ranks
from toolkit.run import EachBatch, Result, Run, main


def whole_episodes(config: "Config", run: Run) -> str | bool:
    return config.returns == "monte-carlo" and "--returns monte-carlo plays whole episodes"


@dataclass(frozen=True, kw_only=True)
class Config(CollectorConfig, CriticSettings):
    recipe = "a2c"

    env: Env = "toolkit/Series-v0"
    collector: CollectorName = "inline"
    core: Literal["mlp", "gru", "lstm"] = "gru"
    envs: int = 16
    steps: int = setting(16, "Steps of each env in one batch.", least=1, ignored=whole_episodes)
    lr: float = 1e-3
    entropy: float = 0.01
    log_every: int = 2_000
    ranks: int | None = setting(
        None, "Learner processes. By default one a GPU.", least=1, most=1024, changeable=True
    )
    returns: Literal["gae", "monte-carlo"] = setting("gae", "monte-carlo plays whole episodes.")
    gae_lambda: float = setting(
        0.95,
        "0 trusts the critic; 1 trusts the rewards.",
        least=0,
        most=1,
        ignored=whole_episodes,
        search="0.7:1",
    )
    lag_correction: bool = setting(
        True,
        "Learn from a batch that older weights played as if the present ones had.",
        before=False,
        ignored=lambda config, run: (
            whole_episodes(config, run) or (not config.acts_ahead and "no collector acts ahead")
        ),
    )
    standardize_returns: bool = setting(False, "Give each batch's Monte-Carlo returns mean 0, variance 1.")
    value_loss: Literal["l2", "smooth-l1"] = setting("l2", "The critic's loss.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.standardize_returns and self.returns != "monte-carlo":
            raise InputError(
                "--standardize-returns needs --returns monte-carlo: GAE bootstraps in raw units."
            )


def add_gae(batch: TensorDict, gae: GAE, config: Config) -> TensorDict:
    if not (config.lag_correction and config.acts_ahead):
        return gae(batch)
    batch = gae_despite_lag(batch, config.gamma, config.gae_lambda)
    return batch.set("advantage", batch["advantage"] * batch["importance"])


def add_monte_carlo(batch: TensorDict, config: Config, ranks: Ranks) -> TensorDict:
    returns = returns_to_go(batch["next", "reward"], batch["next", "done"], config.gamma)
    if config.standardize_returns:
        returns = standardize(returns, ranks, batch["collector", "mask"])
    return batch.set("value_target", returns).set("advantage", returns - batch["state_value"])


def make_learner(model: ActorCritic, config: Config, ranks: Ranks, **options: Any) -> Learner:
    loss = A2CLoss(
        model.actor,
        model.critic,
        entropy_coeff=config.entropy,
        critic_coeff=config.value_weight,
        loss_critic_type=config.value_loss.replace("-", "_"),
        functional=False,
    )
    # Batches of whole episodes differ in length, so compiling would not pay.
    updates = config.frames // (config.envs * config.steps * ranks.size) if config.returns == "gae" else 0
    return Learner(model, loss, config, updates=updates, ranks=ranks, **options)


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        model = run.make_model()
        if config.returns == "gae":
            gae = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, device=run.device)
            # A batch is used once and whole, so its advantages are part of the update.
            learner = make_learner(
                model, config, run.ranks, prepare=lambda batch: add_gae(add_values(model, batch), gae, config)
            )
            collector = make_collector(run.env, model, config, run.ranks)
        else:
            learner = make_learner(model, config, run.ranks)
            collector = episode_collector(run.env, model, config, run.ranks)
        run.track(model=model, learner=learner)

        for batch in run.batches(collector):
            lr = learner.schedule(run.progress, critic_only=run.epochs < config.burn_in)
            if config.returns == "monte-carlo":
                batch = add_monte_carlo(add_values(model, batch), config, run.ranks)
                run.log(explained_variance=explained_variance(batch))
            run.log(learner.step(batch), lr=lr)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
