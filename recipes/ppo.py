"""PPO: collector processes feed one learner.

python recipes/ppo.py --env LunarLander-v3
"""

from dataclasses import dataclass
from typing import Literal

from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from toolkit.collect import CollectorConfig, make_collector
from toolkit.config import CriticSettings, RankSettings, SequenceSettings, setting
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
class Config(CollectorConfig, SequenceSettings, CriticSettings, RankSettings):
    recipe = "ppo"

    envs: int = 16
    steps: int = 128
    hidden: tuple[int, ...] = (128, 128)
    log_std: float = -0.4
    critic_gain: float = 0.0
    lr: float = 5e-4
    lr_schedule: Literal["constant", "linear"] = "linear"
    minibatch: int = setting(128, "Frames in one update.", least=1, search=(64, 128, 256, 512))
    epochs: int = setting(10, "Passes over each batch.", least=1, most=100_000, search="3:20")
    clip: float = setting(
        0.2, "How far the probability ratio may move from 1.", above=0, most=0.99, search="0.1:0.4"
    )
    clip_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 at --frames.")
    gae_lambda: float = setting(
        0.92, "0 trusts the critic; 1 trusts the rewards.", least=0, most=1, search="0.7:1"
    )
    lag_correction: bool = setting(
        True,
        "Learn from a batch that older weights played as if the present ones had.",
        before=False,
        ignored=lambda config, run: not config.acts_ahead and "the collector does not act ahead",
    )
    target_kl: float | None = setting(
        None,
        "Leave a batch after an epoch whose KL passes this.",
        above=0,
        ignored=lambda config, run: config.epochs == 1 and "there is one epoch",
    )


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        model = run.make_model()
        advantage = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None)
        loss = ClipPPOLoss(
            model.actor,
            model.critic,
            clip_epsilon=config.clip,
            entropy_coeff=config.entropy,
            critic_coeff=config.value_weight,
            loss_critic_type="l2",
            log_explained_variance=False,
            functional=False,
        )
        batch_size = config.envs * config.steps
        updates = config.frames * config.epochs // (run.ranks.size * min(config.minibatch, batch_size))
        learner = Learner(model, loss, config, updates=updates, ranks=run.ranks)
        buffer = batch_buffer(batch_size // (config.sequence if model.is_recurrent else 1), run.device)
        collector = make_collector(run.env, model, config, run.ranks)
        run.track(model=model, learner=learner)

        for batch in run.batches(collector):
            lr = learner.schedule(run.progress, critic_only=run.epochs < config.burn_in)
            clip = config.clip * (1 - run.progress if config.clip_schedule == "linear" else 1)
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
            # With no KL to check between them, all the epochs go in one call, which is faster.
            for shuffled in [epochs] if config.target_kl is None else epochs:
                metrics = learner.step(shuffled, config.minibatch)
                run.log(metrics)
                if config.target_kl is not None and metrics["kl"] > config.target_kl:
                    break
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
