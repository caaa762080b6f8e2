"""PPO: collector processes feed one learner.

python recipes/ppo.py --env LunarLander-v3
"""

from dataclasses import dataclass
from typing import Literal

from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from toolkit.collect import CollectorConfig, make_collector
from toolkit.config import PPOSettings, RankSettings, setting
from toolkit.learn import (
    Learner,
    add_values,
    batch_buffer,
    explained_variance,
    gae_despite_lag,
    passes,
    standardize,
)
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(CollectorConfig, PPOSettings, RankSettings):
    recipe = "ppo"

    envs: int = 16
    steps: int = 128
    hidden: tuple[int, ...] = (128, 128)
    log_std: float = -0.4
    critic_gain: float = 0.0
    lr: float = 5e-4
    lr_schedule: Literal["constant", "linear"] = "linear"
    gae_lambda: float = 0.92
    lag_correction: bool = setting(
        True,
        "Learn from a batch that older weights played as if the present ones had.",
        before=False,
    )


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        model = run.make_model()
        advantage = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None)
        loss = ClipPPOLoss(model.actor, model.critic, **config.loss_options())
        batch_size = config.envs * config.steps
        updates = config.frames * config.epochs // (run.ranks.size * min(config.minibatch, batch_size))
        learner = Learner(model, loss, config, updates=updates, ranks=run.ranks)
        buffer = batch_buffer(batch_size // (config.sequence if model.is_recurrent else 1), run.device)
        collector = make_collector(run.env, model, config, run.ranks)
        run.track(model=model, learner=learner)

        for batch in run.batches(collector):
            lr = learner.schedule(run.progress, critic_only=run.epochs < config.burn_in)
            clip = config.clip_at(run.progress)
            loss.clip_epsilon.fill_(clip)

            batch = add_values(model, batch)
            if config.lag_correction and config.acts_ahead:
                batch = gae_despite_lag(batch, config.gamma, config.gae_lambda)
            else:
                batch = advantage(batch)
            played = batch.get(("collector", "mask"), None)  # some vector envs spend steps on resetting
            batch["advantage"] = standardize(batch["advantage"], run.ranks, played)
            batch["advantage"] *= batch.get("importance", 1)
            buffer.empty()
            buffer.extend(learner.samples(batch, config.sequence))
            run.log(lr=lr, clip=clip, explained_variance=explained_variance(batch))

            epochs = passes(buffer, config.epochs, config.minibatch)
            run.log(learner.step(epochs, config.minibatch, target_kl=config.target_kl))
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
