"""Multi-agent PPO on a PettingZoo env: MAPPO, or with local critics IPPO.

python recipes/mappo.py --env mpe2.simple_tag_v3:parallel_env
"""

from dataclasses import dataclass
from typing import Literal

from torchrl.objectives import IPPOLoss, MAPPOLoss
from torchrl.objectives.value import GAE

from toolkit import InputError
from toolkit.collect import CollectorName, TeamConfig, make_collector
from toolkit.config import Env, setting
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
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(TeamConfig):
    recipe = "mappo"

    env: Env = "mpe2.simple_spread_v3:parallel_env"
    collector: CollectorName = "sync"
    envs: int = 16
    steps: int = 128
    hidden: tuple[int, ...] = (128, 128)
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    minibatch: int = setting(512, "Steps of single agents in one update.", least=1)
    epochs: int = setting(8, "Passes over each batch.", least=1, most=100_000)
    clip: float = setting(0.2, "How far the probability ratio may move from 1.", above=0, most=0.99)
    gae_lambda: float = setting(0.95, "0 trusts the critic; 1 trusts the rewards.", least=0, most=1)
    value_weight: float = setting(0.5, "Weight of the critic's squared error.", above=0)
    sequence: int = setting(
        16,
        "Steps that gradients flow back through in a recurrent core.",
        least=1,
        ignored=lambda config, run: config.core == "mlp" and "--core is mlp",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.core != "mlp" and self.steps % self.sequence:
            raise InputError(f"--sequence {self.sequence} must divide --steps {self.steps}.")


def make_learner(policy: ActorCritic, config: Config) -> Learner:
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
    return Learner(policy, loss, config, updates=config.frames * config.epochs // config.minibatch)


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, each_batch=each_batch) as run:
        team = run.make_team()
        advantage = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None)
        learners = {name: make_learner(policy, config) for name, policy in team.policies.items()}
        collector = make_collector(run.env, team, config)
        run.track(model=team, **{f"learner_{name}": learner for name, learner in learners.items()})

        for joint in run.batches(collector):
            for name, batch in team.split(joint).items():  # a row for each of a policy's agents in each env
                learner, batch = learners[name], add_values(team.policies[name], batch)
                if config.acts_ahead:
                    batch = gae_despite_lag(batch, config.gamma, config.gae_lambda)
                else:
                    batch = advantage(batch)
                batch["advantage"] = standardize(batch["advantage"], where=batch["collector", "mask"])
                batch["advantage"] *= batch.get("importance", 1)
                samples = learner.samples(batch, config.sequence)
                buffer = batch_buffer(len(samples), run.device)
                buffer.extend(samples)

                run.log(lr=learner.schedule(run.progress))
                metrics = learner.step(passes(buffer, config.epochs, config.minibatch), config.minibatch)
                metrics["explained_variance"] = explained_variance(batch)
                run.log(
                    metrics | {f"{key}_{name}": value for key, value in metrics.items() if len(learners) > 1}
                )
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
