"""Multi-agent PPO on a PettingZoo env: MAPPO, or with local critics IPPO.

python recipes/mappo.py --env mpe2.simple_tag_v3:parallel_env
"""

from dataclasses import dataclass
from typing import Literal

from tensordict import TensorDict
from torchrl.objectives import IPPOLoss, MAPPOLoss
from torchrl.objectives.value import GAE

from toolkit.collect import CollectorName, TeamConfig, make_collector
from toolkit.config import Env, PPOSettings, RankSettings, setting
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
class Config(TeamConfig, PPOSettings, RankSettings):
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
    minibatch: int = setting(512, "Steps of single agents in one update.", least=1, search=(256, 512, 1_024))
    epochs: int = 8
    gae_lambda: float = 0.8


def make_learner(policy: ActorCritic, config: Config, ranks: Ranks) -> tuple[Learner, MAPPOLoss | IPPOLoss]:
    kind = MAPPOLoss if config.critic == "central" else IPPOLoss
    # Its own normalising would count absent agents.
    loss = kind(policy.actor, policy.critic, normalize_advantage=False, **config.loss_options())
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
            clip = config.clip_at(run.progress)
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
                metrics = learner.step(epochs, config.minibatch, target_kl=config.target_kl)
                metrics["explained_variance"] = explained_variance(batch)
                run.log(metrics)
                if len(learners) > 1:
                    run.log({f"{key}_{name}": value for key, value in metrics.items()})
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
