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
from toolkit.config import Activation, DataSettings, Env, RankSettings, RunConfig, setting
from toolkit.learn import Learner
from toolkit.models import ActorCritic
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig, RankSettings, DataSettings):
    recipe = "bc"
    critic = False
    without = {
        **dict.fromkeys(("gamma", "normalize_rewards", "reward_clip", "reward_scale"), "it reads no rewards"),
        **dict.fromkeys(("collector", "info_keys"), "its frames come from --data"),
        **dict.fromkeys(("burn_in", "critic_gain"), "it has no critic"),
    }

    env: Env = "none"
    validation: float = setting(0.1, "The share of rows, from the end, that is held out.", least=0, most=0.9)
    minibatch: int = setting(128, "Rows in one update.", least=1)
    frames: int = setting(500_000, "Rows to train on, counting each every time.", least=1, changeable=True)
    steps: int = 1_024
    lr: float = 3e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    stop_on: Literal["recent", "running", "eval"] = "eval"
    eval_every: int = 100_000
    normalize_rewards: bool = False
    # With these, the network is one that sac can take over too.
    activation: tuple[Activation, ...] = ("relu",)
    squash_mean: bool = True
    log_std: float = -1.0
    sequence: int = setting(
        16,
        "Steps that a recurrent core trains on at once, after as many that only fill its memory.",
        least=1,
        ignored=lambda config, run: config.core == "mlp" and "--core is mlp",
    )
    lends_network: bool = setting(
        True, "A run that starts from this one takes its network settings.", role="incidental"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_on != "eval":
            raise InputError("bc plays no training episodes, so --stop-on must be eval.")


class CloningLoss(LossModule):
    def __init__(self, model: ActorCritic, entropy: float) -> None:
        super().__init__()
        self.actor, self.entropy = model.actor, entropy

    def forward(self, batch: TensorDict) -> TensorDict:
        policy = self.actor.get_dist(batch)
        likelihoods = policy.log_prob(batch["action"])
        weights = batch.get(("collector", "mask"), torch.ones_like(likelihoods)).float()
        entropy, likelihood = ((x * weights).sum() / weights.sum() for x in (policy.entropy(), likelihoods))
        return TensorDict(loss_policy=-likelihood, loss_entropy=-self.entropy * entropy, entropy=entropy)


def with_empty_memory(model: ActorCritic, rows: TensorDict) -> TensorDict:
    if not model.is_recurrent:
        return rows
    return rows.set("core_state", torch.zeros(*rows.shape, model.state_size, device=model.device))


@torch.no_grad()
def validate(model: ActorCritic, rows: TensorDict) -> dict[str, float]:
    """The loss on held-out rows, the share of choices that are right, and the continuous actions' error."""
    choices, totals = len(model.spaces.choices), torch.zeros(4, device=model.device)
    for part in rows.split(max(1, 4_096 * len(rows) // rows.numel())):
        part = with_empty_memory(model, part.to(model.device).copy())
        errors = (model.greedy(part)[0] - part["action"]).abs().float()
        loss = -model.actor.get_dist(part).log_prob(part["action"])
        figures = [
            loss,
            (errors[..., :choices] == 0).sum(-1),
            errors[..., choices:].sum(-1),
            torch.ones_like(loss),
        ]
        totals += (torch.stack(figures) * part.get(("collector", "mask"), 1)).flatten(1).sum(1)
    *sums, steps = totals.tolist()
    counts = {
        "validation_loss": 1,
        "validation_accuracy": choices,
        "validation_error": model.spaces.continuous,
    }
    return {name: total / n / steps for (name, n), total in zip(counts.items(), sums, strict=True) if n}


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    if not config.data:
        raise InputError(
            "Name the decisions to clone with --data. `toolkit eval RUN --record FILE` makes some."
        )
    with Run(config, train, each_batch) as run:
        model = run.make_model()
        if config.squash_mean and not abs(torch.tensor(list(map(list, model.spaces.limits)))).lt(1e8).all():
            raise InputError("The env's actions have no bounds for tanh to reach. Add --no-squash-mean.")
        if model.log_std is not None:
            model.log_std.requires_grad_(False)  # it would shrink until what starts from it cannot explore
        size, sequence = config.envs * config.steps, config.sequence if model.is_recurrent else None
        drawing = (size, config.validation, config.seed, run.ranks, sequence)
        data = Decisions(config.data, model.spaces, *drawing, config.columns)
        loss = CloningLoss(model, config.entropy)
        updates = config.frames // (config.minibatch * run.ranks.size)
        learner = Learner(model, loss, config, updates=updates, ranks=run.ranks)
        run.track(model=model, learner=learner)

        for batch in run.batches(data):
            run.log(lr=learner.schedule(run.progress))
            run.log(learner.step(with_empty_memory(model, batch), config.minibatch))
            if len(data.validation):  # an even sample, if there are many
                run.log(validate(model, data.validation[:: 1 + data.validation.numel() // 20_000]))
    return run.result


if __name__ == "__main__":
    main(Config, train)
