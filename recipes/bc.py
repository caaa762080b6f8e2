"""Behaviour cloning: a policy that copies logged decisions, from which ppo or sac can start.

python recipes/bc.py --env CartPole-v1 --data decisions.npz
"""

from dataclasses import dataclass
from typing import Literal

import torch
from tensordict import TensorDict
from torchrl.objectives import LossModule

from toolkit import InputError
from toolkit.collect import Decisions
from toolkit.config import Activation, RunConfig, setting
from toolkit.learn import Learner
from toolkit.models import ActorCritic
from toolkit.run import EachBatch, Result, Run, main


def no_rewards(*_: object) -> str:
    return "cloning reads no rewards"


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    recipe = "bc"
    critic = False

    data: str | None = setting(None, "An .npz of observations and actions, or a Minari id.", changeable=True)
    validation: float = setting(0.1, "The share of rows, from the end, that is held out.", least=0, most=0.9)
    minibatch: int = setting(128, "Rows in one update.", least=1)
    frames: int = setting(500_000, "Rows to train on, counting each every time.", least=1, changeable=True)
    steps: int = 1_024
    lr: float = 3e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    stop_on: Literal["recent", "running", "eval"] = "eval"
    eval_every: int = 100_000
    # With these, the network is one that sac can take over too.
    activation: tuple[Activation, ...] = ("relu",)
    squash_mean: bool = True
    log_std: float = -1.0
    gamma: float = setting(0.99, "No effect.", least=0, most=1, ignored=no_rewards)
    normalize_rewards: bool = setting(False, "No effect.", ignored=no_rewards)
    reward_clip: float | None = setting(None, "No effect.", above=0, ignored=no_rewards)
    reward_scale: float = setting(1.0, "No effect.", above=0, ignored=no_rewards)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.core != "mlp":
            raise InputError("bc trains on single steps, so leave out --core. --frame-stack gives it a past.")
        if self.stop_on != "eval":
            raise InputError("bc plays no training episodes, so --stop-on must be eval.")


class CloningLoss(LossModule):
    def __init__(self, model: ActorCritic, entropy: float) -> None:
        super().__init__()
        self.actor, self.entropy = model.actor, entropy

    def forward(self, batch: TensorDict) -> TensorDict:
        policy = self.actor.get_dist(batch)
        entropy, likelihood = policy.entropy().mean(), policy.log_prob(batch["action"]).mean()
        return TensorDict(loss_policy=-likelihood, loss_entropy=-self.entropy * entropy, entropy=entropy)


@torch.no_grad()
def validate(model: ActorCritic, rows: TensorDict) -> dict[str, float]:
    """The loss on held-out rows, the share of choices that are right, and the continuous actions' error."""
    choices, totals = len(model.spaces.choices), torch.zeros(3, device=model.device)
    for part in rows.split(4_096):
        part = part.to(model.device)
        errors = (model.greedy(part)[0] - part["action"]).abs().float()
        right, distance = (errors[:, :choices] == 0).sum(), errors[:, choices:].sum()
        totals += torch.stack([-model.actor.get_dist(part).log_prob(part["action"]).sum(), right, distance])
    counts = {
        "validation_loss": 1,
        "validation_accuracy": choices,
        "validation_error": model.spaces.continuous,
    }
    return {
        name: total / n / len(rows)
        for (name, n), total in zip(counts.items(), totals.tolist(), strict=True)
        if n
    }


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    if not config.data:
        raise InputError(
            "Name the decisions to clone with --data. `toolkit eval RUN --record FILE` makes some."
        )
    with Run(config, each_batch=each_batch) as run:
        model = run.make_model()
        if config.squash_mean and not abs(torch.tensor(list(map(list, model.spaces.limits)))).lt(1e8).all():
            raise InputError("The env's actions have no bounds for tanh to reach. Add --no-squash-mean.")
        if model.log_std is not None:
            model.log_std.requires_grad_(False)  # it would shrink until what starts from it cannot explore
        data = Decisions(
            config.data, model.spaces, config.envs * config.steps, config.validation, config.seed
        )
        loss = CloningLoss(model, config.entropy)
        learner = Learner(model, loss, config, updates=config.frames // config.minibatch)
        run.track(model=model, learner=learner)

        for batch in run.batches(data):
            run.log(lr=learner.schedule(run.progress))
            run.log(learner.step(batch, config.minibatch))
            if len(data.validation):  # an even sample, if there are many
                run.log(validate(model, data.validation[:: 1 + len(data.validation) // 20_000]))
    return run.result


if __name__ == "__main__":
    main(Config, train)
