"""SAC with categorical critics and weights of fixed length: one setting for tasks whose frames are costly.

python recipes/csac.py --env Hopper-v5
"""

import copy
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import LossModule

from toolkit import InputError
from toolkit.collect import make_collector
from toolkit.config import Env, QLearningConfig, setting
from toolkit.learn import Replay, Update, add_features, make_optimizer, onto_atoms
from toolkit.models import LastingNoise, Spaces, TensorDictAgent, perceptron, sampling_actor
from toolkit.run import EachBatch, Result, Run, main


def for_box(config: Any, run: Run) -> str | bool:
    return not run.env.spaces.continuous and "the actions are discrete"


@dataclass(frozen=True, kw_only=True)
class Config(QLearningConfig):
    recipe = "csac"
    without = {"learn_temperature": "its temperature always follows --target-entropy or --entropy-share"}

    env: Env = "Pendulum-v1"
    frames: int = 100_000
    steps: int = 32
    hidden: tuple[int, ...] = (128, 128)
    layer_norm: bool = True
    minibatch: int = 128
    replay_ratio: float = 128.0
    n_step: int = 2
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    critic_hidden: tuple[int, ...] = setting((192, 192), "Widths of the critics.", least=1, most=65_536)
    atoms: int = setting(64, "Returns that a critic chooses among.", least=2, most=1_000)
    tau: float = setting(0.02, "How fast the target critics follow.", above=0, most=1, search="0.003:0.1:log")
    policy_delay: int = setting(2, "Updates of the critics for each of the actor.", least=1, most=32)
    temperature: float = setting(0.01, "First weight of the entropy bonus.", above=0)
    target_entropy: float = setting(
        -0.5, "The entropy to keep, for each action in [-1, 1].", ignored=for_box, search="-2:0"
    )
    entropy_share: float = setting(
        0.7,
        "That for discrete actions, as a share of the most.",
        least=0,
        most=1,
        ignored=lambda config, run: run.env.spaces.continuous and "the actions are continuous",
    )
    noise_steps: float = setting(1.0, "Steps that exploration noise lasts.", least=1, ignored=for_box)
    burn_in: int = setting(0, "Batches after the warm-up that train only the critics.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.normalize_rewards:
            raise InputError("csac's critics cover a fixed range, so it needs --normalize-rewards.")


def make_policy(spaces: Spaces, **shape: Any) -> ProbabilisticActor:
    return sampling_actor(spaces, **shape)


class CategoricalSACLoss(LossModule):
    """Each of two critics gives the chances of `atoms` returns, for the action or for each discrete one."""

    support: Tensor

    def __init__(self, agent: TensorDictAgent, config: Config) -> None:
        super().__init__()
        spaces, self.config, self.actor = agent.critic_spaces, config, agent.policy
        self.is_box, self.log_reach, outputs = bool(spaces.continuous), 0.0, config.atoms
        if self.is_box:
            low, high = spaces.bounds.values()
            self.log_reach = float(((high - low) / 2).log().sum())
            self.target_entropy = config.target_entropy * spaces.continuous
        else:
            self.target_entropy = config.entropy_share * math.log(spaces.options)
            outputs *= spaces.options
        layers: dict[str, Any] = {"activation": config.activation, "layer_norm": config.layer_norm}
        layers["action_gain"] = 3  # or many standardised observations would drown a few small actions
        self.critics = nn.ModuleList(
            perceptron(spaces, config.critic_hidden, outputs, ["odds"], with_action=self.is_box, **layers)
            for _ in range(2)
        )
        self.to_unit_length()
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.temperature)))
        self.register_buffer("support", torch.linspace(-5, 5, config.atoms) * config.reward_scale)

    @torch.no_grad()
    def to_unit_length(self) -> None:
        """Weights that grew would learn ever more slowly, because a layer norm undoes their size."""
        actor = [] if self.config.init_from else self.actor.modules()  # a trained one would act otherwise
        for layer in [*actor, *self.critics.modules()]:
            if self.config.layer_norm and isinstance(layer, nn.Linear):
                layer.weight /= layer.weight.norm(dim=1, keepdim=True)

    def log_chances(self, critics: nn.ModuleList, batch: TensorDict) -> Tensor:
        """Of shape (2, *batch, actions, atoms)."""
        odds = torch.stack([critic(batch.copy())["odds"] for critic in critics])
        return odds.unflatten(-1, (-1, self.config.atoms)).log_softmax(-1)

    def outlook(self, critics: nn.ModuleList, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """The chances of each return under the policy, and its entropy."""
        policy = self.actor.get_dist(batch := batch.copy())
        if self.is_box:
            batch["action"], log_prob = policy.rsample_and_log_prob()
        first, second = self.log_chances(critics, batch).exp()
        lower = torch.where(((first - second) * self.support).sum(-1, keepdim=True) < 0, first, second)
        chances = lower if critics is self.targets else (first + second) / 2  # or the actor would be timid
        if self.is_box:
            return chances.squeeze(-2), -log_prob - self.log_reach
        return (policy.probs.unsqueeze(-1) * chances).sum(-2), policy.entropy()

    @torch.no_grad()
    def target(self, batch: TensorDict) -> Tensor:
        """The next step's chances, moved by the reward and the entropy bonus."""
        after = batch["next"]
        chances, entropy = self.outlook(self.targets, after)
        discount = self.config.gamma ** batch.get("steps_to_next_obs", 1) * ~after["terminated"]
        returns = after["reward"] + discount * (self.support + self.log_alpha.exp() * entropy.unsqueeze(-1))
        return onto_atoms(returns, chances, self.support)

    def value_loss(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """The cross-entropy, and each step's error."""
        target, guess = self.target(batch), self.log_chances(self.critics, batch)
        if not self.is_box:
            guess = torch.take_along_dim(guess, batch["action"][None, ..., None, None], -2)
        guess = guess.squeeze(-2)
        errors = ((guess.detach().exp() - target) * self.support).sum(-1).abs().amax(0)
        return weighted_mean(-(target * guess).sum(-1).sum(0), batch), errors

    def forward(self, batch: TensorDict) -> TensorDict:
        """The actor's loss and the temperature's."""
        chances, entropies = self.outlook(self.critics, batch)
        value, entropy = (weighted_mean(own, batch) for own in ((chances * self.support).sum(-1), entropies))
        alpha = self.log_alpha.exp().detach()
        wanted: Tensor | float = self.target_entropy
        if "action_mask" in batch:  # fewer legal actions allow less entropy
            wanted = self.config.entropy_share * weighted_mean(batch["action_mask"].sum(-1).log(), batch)
        terms = TensorDict(loss_actor=-value - alpha * entropy, alpha=alpha, entropy=entropy, q_value=value)
        return terms.set("loss_alpha", self.log_alpha * (entropy.detach() - wanted))


def weighted_mean(values: Tensor, batch: TensorDict) -> Tensor:
    weights = batch.get("priority_weight", None)
    return values.mean() if weights is None else (values * weights).sum() / weights.sum()


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        shape = {"hidden": config.hidden, "activation": config.activation, "layer_norm": config.layer_norm}
        agent = run.make_agent(make_policy, **shape)
        loss = CategoricalSACLoss(agent, config).to(run.device)
        actor = make_optimizer([*agent.policy.parameters(), loss.log_alpha], config)
        valuing = nn.ModuleList([loss.critics, agent.front])  # only the critics train an encoder or a core
        critics = make_optimizer(valuing.parameters(), config)
        trains_actor = torch.ones((), device=run.device)

        def step(batch: TensorDict) -> TensorDict:
            """One whole cycle, because a step that counted its own calls could not be compiled."""
            errors = []
            for minibatch in batch.chunk(config.policy_delay):
                loss_qvalue, error = loss.value_loss(add_features(agent, minibatch, config.n_step))
                critics.zero_grad()
                update.backward(loss_qvalue)
                critics.step()
                errors.append(error)
                for target, weight in zip(loss.targets.parameters(), loss.critics.parameters(), strict=True):
                    target.lerp_(weight.detach(), config.tau)
            batch["td_error"] = torch.cat(errors)
            terms = loss(minibatch)
            update.backward(trains_actor * (terms["loss_actor"] + terms["loss_alpha"]), sparing=valuing)
            actor.step()
            terms["q_value"] = agent.unscale_value(terms["q_value"]).squeeze()
            return terms.set("loss_qvalue", loss_qvalue)

        update = Update(step, config, optimizers=[actor, critics], ranks=run.ranks)
        replay, cycle = Replay(agent, config, run.env, run.ranks), config.policy_delay * config.minibatch
        lasts = config.noise_steps > 1 and agent.spaces.continuous
        explorer = agent.exploring(LastingNoise(agent.spaces, config.noise_steps)) if lasts else agent
        collector = make_collector(run.env, explorer, config, run.ranks, random_frames=config.random_frames)
        run.track(model=agent, learner=update, loss=loss, replay=replay)

        for batch in run.batches(collector, to_device=False):
            replay.extend(batch)
            actor.schedule(run.progress)
            lr = critics.schedule(run.progress)
            trains_actor.fill_(run.frames >= config.warm_up + config.burn_in * batch.numel() * run.ranks.size)
            for samples in replay.samples(cycle):
                run.log(update(samples, cycle))
            loss.to_unit_length()
            run.log(lr=lr, replay_frames=replay.frames)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
