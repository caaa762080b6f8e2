"""A user's one-file recipe: their own actor, their own loss, and a stock optimiser."""

from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor

from toolkit.collect import make_collector
from toolkit.config import AgentConfig, setting
from toolkit.learn import Update
from toolkit.run import Run, main


@dataclass(frozen=True, kw_only=True)
class Config(AgentConfig):
    recipe = "bandit"

    steps: int = 8
    lr: float = 0.05
    width: int = setting(8, "Width of the hidden layer.", least=1)


def make_policy(spaces, width):
    body = TensorDictModule(MLP(spaces.width, spaces.choices[0], num_cells=[width]), spaces.keys, ["logits"])
    return ProbabilisticActor(body, ["logits"], distribution_class=OneHotCategorical)


def train(config):
    with Run(config) as run:
        agent = run.make_agent(make_policy, width=config.width)
        optimizer = torch.optim.AdamW(agent.parameters(), config.lr)

        def step(batch):
            log_prob = agent.policy.get_dist(batch.select("observation")).log_prob(batch["action"])
            loss = -(log_prob * (batch["next", "reward"].squeeze(-1) - 0.5)).mean()
            update.backward(loss)
            optimizer.step()
            return {"loss": loss}

        update = Update(step, config, optimizers=[optimizer])
        collector = make_collector(run.env, agent, config)
        run.track(model=agent, learner=update)
        for batch in run.batches(collector):
            run.log(update(batch))
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
