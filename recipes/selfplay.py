"""Self-play for turn-based games: PPO against its present self and a pool of earlier ones.

python recipes/selfplay.py --env open_spiel:connect_four
"""

from dataclasses import dataclass
from typing import Literal

from tensordict import TensorDict
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from toolkit.collect import CollectorName, GameConfig, make_collector
from toolkit.config import (
    Activation,
    Env,
    PPOSettings,
    RankSettings,
    setting,
)
from toolkit.learn import (
    Learner,
    add_values,
    batch_buffer,
    explained_variance,
    gae_despite_lag,
    passes,
    standardize,
)
from toolkit.models import ActorCritic, Pool
from toolkit.parallel import Ranks
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(GameConfig, PPOSettings, RankSettings):
    recipe = "selfplay"

    env: Env = "open_spiel:tic_tac_toe"
    collector: CollectorName = "sync"
    frames: int = 2_000_000
    envs: int = 128
    steps: int = 64
    gamma: float = 0.999
    hidden: tuple[int, ...] = (128, 128)
    activation: tuple[Activation, ...] = ("relu",)
    critic_gain: float = 0.0
    lr: float = 5e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    entropy: float = 0.05
    minibatch: int = setting(2_048, "Moves in one update.", least=1, search=(512, 1_024, 2_048, 4_096))
    epochs: int = setting(2, "Passes over each batch.", least=1, most=100_000, search="1:6")
    gae_lambda: float = setting(
        0.4, "0 trusts the critic; 1 trusts the rewards.", least=0, most=1, search="0:1"
    )
    pool: int = setting(8, "Earlier selves that are kept as rivals.", least=1, most=1_000)
    pool_every: int = setting(12, "Batches between additions to the pool.", least=1)
    magnet: float = setting(0.3, "Weight of a pull towards the pool.", least=0, search="0.1:1:log")
    step_weight: float = setting(3.0, "Weight of a pull towards the policy that played.", least=0)
    barrier: float = setting(0.012, "Weight of a pull that keeps every legal move in use.", least=0)
    averaged: float = setting(
        0.4,
        "The run ends on its mean weights over this last share of --frames.",
        least=0,
        most=1,
        before=0.0,
        ignored=lambda config, run: not config.is_hidden(run.env.spaces) and "information is perfect",
    )


class SelfPlayLoss(ClipPPOLoss):
    step_weight = barrier = 0.0

    def forward(self, batch: TensorDict) -> TensorDict:
        terms, policy = super().forward(batch), self.actor_network.get_dist(batch)
        shares = batch["collector", "mask"] / batch["collector", "mask"].sum().clamp_min(1)
        # Clipping lets the least advantage move a policy far, and rivals then chase each other in circles.
        moved = policy.log_prob(batch["action"]) - batch["action_log_prob"]
        terms["loss_step"] = self.step_weight * (shares * moved.clamp(-9, 9).square()).sum() / 2
        # Entropy lets a poor move become so rare that the answer to it is forgotten.
        log_chances = policy.packed().log_softmax(-1)
        is_legal = log_chances > -1e8
        rarity = -(log_chances * is_legal).sum(-1) / is_legal.sum(-1)
        return terms.set("loss_barrier", self.barrier * (shares * rarity).sum())


def make_learner(policy: ActorCritic, config: Config, ranks: Ranks) -> tuple[Learner, SelfPlayLoss]:
    loss = SelfPlayLoss(policy.actor, policy.critic, **config.loss_options())
    loss.step_weight, loss.barrier = config.step_weight, config.barrier
    updates = config.frames * config.epochs // (config.minibatch * ranks.size)
    return Learner(policy, loss, config, updates=updates, ranks=ranks), loss


def with_advantages(
    policy: ActorCritic, rival: ActorCritic, moves: TensorDict, config: Config, ranks: Ranks
) -> TensorDict:
    batch = add_values(policy, moves)
    if config.lag_correction and config.acts_ahead:
        batch = gae_despite_lag(batch, config.gamma, config.gae_lambda)
    else:
        batch = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None)(batch)
    advantage = standardize(batch["advantage"], ranks, batch["collector", "mask"])
    if config.magnet:  # its gradient is that of the KL divergence from the rival
        drift = batch["current_log_prob"] - rival.log_prob_of(moves)
        advantage -= config.magnet * drift.clamp(-5, 5).unsqueeze(-1)
    return batch.set("advantage", advantage * batch.get("importance", 1))


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        players = run.make_players()
        pool = Pool(players, config.pool)
        learners = {name: make_learner(own, config, run.ranks) for name, own in players.policies.items()}
        collector = make_collector(run.env, players, config, run.ranks)
        run.track(model=players, pool=pool, **{f"learner_{name}": own for name, (own, _) in learners.items()})

        for games in run.batches(collector):
            if run.epochs % config.pool_every == 0:
                pool.add()
            pool.next_rival()
            # In each policy's batch, a step goes from one of a seat's turns to its next.
            for name, moves in players.split(games, run.ranks).items():
                learner, loss = learners[name]
                loss.clip_epsilon.fill_(config.clip_at(run.progress))
                lr = learner.schedule(run.progress, critic_only=run.epochs < config.burn_in)
                batch = with_advantages(
                    players.policies[name], players.rivals[name], moves, config, run.ranks
                )
                samples = learner.samples(batch, config.sequence)
                buffer = batch_buffer(len(samples), run.device)
                buffer.extend(samples)
                epochs = passes(buffer, config.epochs, config.minibatch)
                run.log(learner.step(epochs, config.minibatch, target_kl=config.target_kl))
                run.log(lr=lr, explained_variance=explained_variance(batch))
            # Rivals never quite stop circling, and the middle of their circle is the hardest to exploit.
            if config.is_hidden(run.env.spaces) and run.progress > 1 - config.averaged:
                pool.add_to_mean()
                if run.frames + games.numel() * run.ranks.size >= config.frames:
                    pool.become_mean()
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
