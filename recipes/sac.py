"""SAC: an off-policy actor-critic for continuous or discrete actions. With --quantiles it is TQC.

python recipes/sac.py --env Pendulum-v1
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import DiscreteSACLoss, SACLoss, SoftUpdate, TQCLoss

from toolkit import InputError
from toolkit.collect import make_collector
from toolkit.config import Env, QLearningConfig, setting
from toolkit.learn import Replay, Update, add_features, make_optimizer
from toolkit.models import LastingNoise, Spaces, TensorDictAgent, perceptron, sampling_actor
from toolkit.run import EachBatch, Result, Run, main


def for_box(config: Any, run: Run) -> str | bool:
    return not run.env.spaces.continuous and "the actions are discrete"


@dataclass(frozen=True, kw_only=True)
class Config(QLearningConfig):
    recipe = "sac"

    env: Env = "Pendulum-v1"
    tau: float = setting(
        0.005, "How fast the target critics follow.", above=0, most=1, search="0.003:0.1:log"
    )
    temperature: float = setting(0.01, "First weight of the entropy bonus.", above=0)
    learn_temperature: bool = setting(True, "Move the temperature until the entropy is as asked.")
    target_entropy: float = setting(
        -1.0, "That entropy, for each action in [-1, 1].", ignored=for_box, search="-2:0"
    )
    entropy_share: float = setting(
        0.3,
        "That entropy for discrete actions, as a share of the most there can be.",
        least=0,
        most=1,
        ignored=lambda config, run: run.env.spaces.continuous and "the actions are continuous",
    )
    noise_steps: float = setting(1.0, "Steps that exploration noise lasts.", least=1, ignored=for_box)
    mean_clip: float | None = setting(
        None, "Clip the mean to this size, before tanh.", above=0, ignored=for_box
    )
    burn_in: int = setting(0, "Batches after the warm-up that train only the critics.", least=0)
    quantiles: int = setting(1, "Of the return, from each critic; TQC has 25.", least=1, most=1_000)
    drop: int = setting(
        2,
        "How many of each critic's highest quantiles the target leaves out.",
        least=0,
        ignored=lambda config, run: config.quantiles == 1 and "--quantiles is 1",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 1 < self.quantiles <= self.drop:
            raise InputError(f"--drop {self.drop} leaves none of --quantiles {self.quantiles}. Lower it.")


def make_policy(spaces: Spaces, **shape: Any) -> ProbabilisticActor:
    return sampling_actor(spaces, **shape)


def make_loss(agent: TensorDictAgent, config: Config) -> SACLoss | DiscreteSACLoss:
    spaces, is_box = agent.critic_spaces, bool(agent.spaces.continuous)
    outputs, key = (config.quantiles, "state_action_value") if is_box else (spaces.options, "action_value")
    layers: dict[str, Any] = {"activation": config.activation, "layer_norm": config.layer_norm}
    # Given one critic, a loss would copy it and draw all its weights anew.
    critics = [
        perceptron(spaces, config.hidden, outputs, [key], with_action=is_box, **layers) for _ in range(2)
    ]
    networks = (agent.policy, [critic.to(agent.device) for critic in critics])
    options = {"alpha_init": config.temperature, "fixed_alpha": not config.learn_temperature}
    options |= {"num_qvalue_nets": 2, "deactivate_vmap": spaces.has_images}
    if not is_box:
        if config.quantiles > 1:
            raise InputError("--quantiles needs continuous actions. Leave it out, or use dqn.")
        options["target_entropy"] = config.entropy_share * math.log(spaces.options)
        return DiscreteSACLoss(*networks, action_space="categorical", loss_function="l2", **options)
    low, high = spaces.bounds.values()
    options["target_entropy"] = float((config.target_entropy + ((high - low) / 2).log()).sum())
    if config.quantiles > 1:
        return TQCLoss(*networks, top_quantiles_to_drop_per_net=config.drop, **options)
    return SACLoss(*networks, loss_function="l2", **options)


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        agent = run.make_agent(
            make_policy, hidden=config.hidden, mean_clip=config.mean_clip, activation=config.activation
        )
        loss = make_loss(agent, config)
        loss.make_value_estimator(gamma=config.gamma, device=run.device)
        targets = SoftUpdate(loss, tau=config.tau)
        optimizer = make_optimizer([*loss.parameters(), *agent.front.parameters()], config)
        trains_actor = torch.ones((), device=run.device)

        def step(batch: TensorDict) -> TensorDict:
            if "action_mask" in batch:  # fewer legal actions allow less entropy
                loss.target_entropy.copy_(config.entropy_share * batch["action_mask"].sum(-1).log().mean())
            terms = loss(add_features(agent, batch, config.n_step))
            update.backward(terms["loss_qvalue"])  # this alone trains an encoder or a core
            update.backward(trains_actor * (terms["loss_actor"] + terms["loss_alpha"]), sparing=agent.front)
            optimizer.step()
            targets.step()
            return terms.set("q_value", agent.unscale_value(-terms["loss_actor"].detach()).squeeze())

        update = Update(step, config, optimizers=[optimizer], ranks=run.ranks)
        replay = Replay(agent, config, run.env, run.ranks)
        lasts = config.noise_steps > 1 and agent.spaces.continuous
        explorer = agent.exploring(LastingNoise(agent.spaces, config.noise_steps)) if lasts else agent
        collector = make_collector(run.env, explorer, config, run.ranks, random_frames=config.random_frames)
        run.track(model=agent, learner=update, loss=loss, replay=replay)

        for batch in run.batches(collector, to_device=False):
            replay.extend(batch)
            lr = optimizer.schedule(run.progress)
            trains_actor.fill_(run.frames >= config.warm_up + config.burn_in * batch.numel() * run.ranks.size)
            for samples in replay.samples(config.minibatch):
                run.log(update(samples, config.minibatch))
            run.log(lr=lr, replay_frames=replay.frames)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
