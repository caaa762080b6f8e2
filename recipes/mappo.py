"""Multi-agent PPO on a PettingZoo env: MAPPO, or with local critics IPPO.

python recipes/mappo.py --env mpe2.simple_tag_v3:parallel_env
"""

from dataclasses import dataclass
from typing import Literal

from tensordict import TensorDict
from torchrl.objectives import IPPOLoss, MAPPOLoss
from torchrl.objectives.value import GAE

from toolkit.collect import CollectorName, TeamConfig, make_collector
from toolkit.config import CriticSettings, Env, RankSettings, SequenceSettings, setting
from toolkit.learn import (
    Learner,
    add_values,
    batch_buffer,
    explained_variance,
    gae_despite_lag,
    passes,
    standardize,
)
from toolkit.models import ActorCritic
from toolkit.parallel import Ranks
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(TeamConfig, SequenceSettings, CriticSettings, RankSettings):
    recipe = "mappo"

    env: Env = "mpe2.simple_spread_v3:parallel_env"
    collector: CollectorName = "sync"
    envs: int = 16
    steps: int = 64
    gamma: float = 0.95
    hidden: tuple[int, ...] = (128, 128)
    critic_gain: float = 0.0
    lr: float = 1.5e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    minibatch: int = setting(512, "Steps of single agents in one update.", least=1)
    epochs: int = setting(8, "Passes over each batch.", least=1, most=100_000, search="3:20")
    clip: float = setting(
        0.2, "How far the probability ratio may move from 1.", above=0, most=0.99, search="0.1:0.4"
    )
    clip_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 at --frames.")
    gae_lambda: float = setting(
        0.8, "0 trusts the critic; 1 trusts the rewards.", least=0, most=1, search="0.7:1"
    )
    lag_correction: bool = setting(
        True,
        "Learn from a batch that older weights played as if the present ones had.",
        ignored=lambda config, run: not config.acts_ahead and "the collector does not act ahead",
    )
    target_kl: float | None = setting(
        None,
        "Leave a batch after an epoch whose KL passes this.",
        above=0,
        ignored=lambda config, run: config.epochs == 1 and "there is one epoch",
    )


def make_learner(policy: ActorCritic, config: Config, ranks: Ranks) -> tuple[Learner, MAPPOLoss | IPPOLoss]:
    loss = (MAPPOLoss if config.critic == "central" else IPPOLoss)(
        policy.actor,
        policy.critic,
        clip_epsilon=config.clip,
        entropy_coeff=config.entropy,
        critic_coeff=config.value_weight,
        loss_critic_type="l2",
        normalize_advantage=False,  # the loss would count absent agents
        log_explained_variance=False,
        functional=False,
    )
    updates = config.frames * config.epochs // (config.minibatch * ranks.size)
    return Learner(policy, loss, config, updates=updates, ranks=ranks), loss


def with_advantages(policy: ActorCritic, batch: TensorDict, config: Config, ranks: Ranks) -> TensorDict:
    batch = add_values(policy, batch)
    if config.lag_correction and config.acts_ahead:
        batch = gae_despite_lag(batch, config.gamma, config.gae_lambda)
    else:
        batch = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None)(batch)
    batch["advantage"] = standardize(batch["advantage"], ranks, batch["collector", "mask"])
    batch["advantage"] *= batch.get("importance", 1)
    return batch


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        team = run.make_team()
        learners = {name: make_learner(policy, config, run.ranks) for name, policy in team.policies.items()}
        collector = make_collector(run.env, team, config, run.ranks)
        run.track(model=team, **{f"learner_{name}": learner for name, (learner, _) in learners.items()})

        for joint in run.batches(collector):
            clip = config.clip * (1 - run.progress if config.clip_schedule == "linear" else 1)
            # Each policy's batch has a row for each of its agents in each env.
            for name, batch in team.split(joint, run.ranks).items():
                learner, loss = learners[name]
                loss.clip_epsilon.fill_(clip)
                run.log(lr=learner.schedule(run.progress, critic_only=run.epochs < config.burn_in), clip=clip)
                batch = with_advantages(team.policies[name], batch, config, run.ranks)
                samples = learner.samples(batch, config.sequence)
                buffer = batch_buffer(len(samples), run.device)
                buffer.extend(samples)

                epochs = passes(buffer, config.epochs, config.minibatch)
                for shuffled in [epochs] if config.target_kl is None else epochs:
                    metrics = learner.step(shuffled, config.minibatch)
                    if config.target_kl is not None and metrics["kl"] > config.target_kl:
                        break
                metrics["explained_variance"] = explained_variance(batch)
                run.log(metrics)
                if len(learners) > 1:
                    run.log({f"{key}_{name}": value for key, value in metrics.items()})
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
