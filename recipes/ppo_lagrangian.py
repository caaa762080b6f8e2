"""PPO that keeps a cost under a limit, with a cost critic and a PID multiplier.

python recipes/ppo_lagrangian.py --env my_env.py:make --cost-limit 25
"""

from dataclasses import dataclass
from typing import Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from toolkit import InputError
from toolkit.collect import CollectorConfig, CollectorName, make_collector
from toolkit.config import CostSettings, PPOSettings, RankSettings, setting
from toolkit.learn import (
    Learner,
    add_values,
    batch_buffer,
    explained_variance,
    gae_despite_lag,
    passes,
    returns_to_go,
    standardize,
)
from toolkit.parallel import Ranks
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(CostSettings, CollectorConfig, PPOSettings, RankSettings):
    recipe = "ppo_lagrangian"

    collector: CollectorName = "sync"
    envs: int = 16
    steps: int = 128
    hidden: tuple[int, ...] = (128, 128)
    entropy: float = 0.01  # with less noise, it may settle for a policy that is safe and idle
    critic_gain: float = 0.0
    lr: float = 5e-4
    lr_schedule: Literal["constant", "linear"] = "linear"
    margin: float = setting(0.03, "The share of the limit by which it aims to stay under.", least=0, most=1)
    gain_p: float = setting(3.0, "The multiplier's share of the present excess of cost.", least=0)
    gain_i: float = setting(0.06, "What each batch adds to it of that excess.", least=0)
    gain_d: float = setting(0.5, "Its share of the cost's rise, which damps swings.", least=0)


class Multiplier(nn.Module):
    """The price of cost. It reads shares and not amounts, so units do not matter."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.summed_excess, self.usual_cost, self.costs_seen, self.cost_squares, self.steps = (
            nn.Buffer(torch.zeros((), dtype=torch.float64)) for _ in range(5)
        )

    def after(self, cost: float | None) -> float:
        """`cost` is the mean of recent episodes, if any has ended."""
        config, summed = self.config, float(self.summed_excess)
        if cost is None or config.cost_limit is None:
            return summed
        usual = float(self.usual_cost) if self.costs_seen else cost
        size = (abs(config.cost_limit) + max(abs(usual), abs(cost) / 2)) / 2 or 1.0
        aim = config.cost_limit - config.margin * abs(config.cost_limit)
        excess, rise = (cost - aim) / size, max(0.0, cost - usual) / size
        self.summed_excess.fill_(summed := max(0.0, summed + config.gain_i * excess))
        self.usual_cost.fill_(0.8 * usual + 0.2 * cost)
        self.costs_seen.add_(1)
        return max(0.0, summed + config.gain_p * excess + config.gain_d * rise)

    def scaled(self, costs: Tensor, done: Tensor, ranks: Ranks) -> Tensor:
        """So that the critic's two targets are of one size."""
        squares = returns_to_go(costs, done, self.config.gamma).double().square()
        self.cost_squares.add_(float(ranks.sum(squares.sum())))
        self.steps.add_(squares.numel() * ranks.size)
        return (costs / (float(self.cost_squares / self.steps) ** 0.5 or 1.0)).clamp(-10, 10)


def with_advantages(batch: TensorDict, column: int, paid: Tensor, config: Config) -> TensorDict:
    """Of the rewards for column 0 of the critic, or of the costs for column 1."""
    batch = batch.copy().set(("next", "reward"), paid)
    for key in ("state_value", ("next", "state_value")):
        batch[key] = batch[key][..., column : column + 1]
    if config.lag_correction and config.acts_ahead:
        return gae_despite_lag(batch, config.gamma, config.gae_lambda)
    return GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None)(batch)


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    if config.cost_limit is None:
        raise InputError(
            f"Give --cost-limit: the most that an episode's {config.cost} may sum to, on average."
        )
    with Run(config, train, each_batch) as run:
        model, multiplier = run.make_model(), Multiplier(config)
        loss = ClipPPOLoss(model.actor, model.critic, **config.loss_options())
        batch_size = config.envs * config.steps
        updates = config.frames * config.epochs // (run.ranks.size * min(config.minibatch, batch_size))
        learner = Learner(model, loss, config, updates=updates, ranks=run.ranks)
        buffer = batch_buffer(batch_size // (config.sequence if model.is_recurrent else 1), run.device)
        collector = make_collector(run.env, model, config, run.ranks)
        run.track(model=model, learner=learner, multiplier=multiplier)

        for batch in run.batches(collector):
            lr = learner.schedule(run.progress, critic_only=run.epochs < config.burn_in)
            loss.clip_epsilon.fill_(config.clip_at(run.progress))
            price = multiplier.after(run.recent_figures.get(config.cost))
            batch = add_values(model, batch)
            costs = multiplier.scaled(batch["next", "info", config.cost], batch["next", "done"], run.ranks)
            of_cost = with_advantages(batch, 1, costs, config)
            batch = with_advantages(batch, 0, batch["next", "reward"], config)
            run.log(lr=lr, multiplier=price, explained_variance=explained_variance(batch))
            run.log(explained_cost_variance=explained_variance(of_cost))

            played = batch.get(("collector", "mask"), None)  # some vector envs spend steps on resetting
            advantage = standardize(batch["advantage"] - price * of_cost["advantage"], run.ranks, played)
            batch["advantage"] = advantage * batch.get("importance", 1)
            batch["value_target"] = torch.cat([batch["value_target"], of_cost["value_target"]], -1)
            buffer.empty()
            buffer.extend(learner.samples(batch, config.sequence))
            epochs = passes(buffer, config.epochs, config.minibatch)
            run.log(learner.step(epochs, config.minibatch, target_kl=config.target_kl))
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
