"""TD3: an off-policy actor-critic with a deterministic policy, for continuous actions.

python recipes/td3.py --env Pendulum-v1
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor
from torchrl.objectives import SoftUpdate, TD3Loss

from toolkit.collect import make_collector
from toolkit.config import Env, QLearningConfig, setting
from toolkit.learn import Replay, Update, add_features, make_optimizer
from toolkit.models import LastingNoise, Spaces, TensorDictAgent, WithinBounds, perceptron
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(QLearningConfig):
    recipe = "td3"
    without = {"eval_sample": "the policy is deterministic"}

    env: Env = "Pendulum-v1"
    lr: float = 1e-3
    tau: float = setting(
        0.005, "How fast the target networks follow.", above=0, most=1, search="0.003:0.1:log"
    )
    policy_delay: int = setting(2, "Updates of the critics for each of the actor.", least=1, most=32)
    burn_in: int = setting(0, "Batches after the warm-up that train only the critics.", least=0)
    noise: float = setting(
        0.1, "Spread of the exploration noise, for an action in [-1, 1].", least=0, search="0.05:0.5"
    )
    noise_steps: float = setting(1.0, "Steps that exploration noise lasts.", least=1)
    target_noise: float = setting(0.2, "Spread of the noise on a target's action, likewise.", least=0)
    target_noise_clip: float = setting(0.5, "The most that this noise may be.", least=0)


def make_policy(spaces: Spaces, hidden: tuple[int, ...], **layers: Any) -> TensorDictModule:
    return perceptron(spaces, hidden, spaces.continuous, ["action"], WithinBounds(spaces), **layers)


def make_loss(agent: TensorDictAgent, config: Config) -> TD3Loss:
    spaces, keys = agent.critic_spaces, ["state_action_value"]
    layers: dict[str, Any] = {"activation": config.activation, "layer_norm": config.layer_norm}
    # Given one critic, the loss would copy it and draw all its weights anew.
    critics = [perceptron(spaces, config.hidden, 1, keys, with_action=True, **layers) for _ in range(2)]
    low, high = (side.to(agent.device) for side in spaces.bounds.values())
    actor = agent.policy
    if config.critic_keys:  # the loss hands its critics only the keys that its actor reads
        actor = TensorDictSequential(TensorDictModule(lambda *seen: seen, spaces.keys, spaces.keys), actor)
    return TD3Loss(
        actor,
        [critic.to(agent.device) for critic in critics],
        bounds=(low, high),
        policy_noise=config.target_noise * (high - low) / 2,  # the loss takes these in the env's units
        noise_clip=config.target_noise_clip * (high - low) / 2,
        loss_function="l2",
        deactivate_vmap=spaces.has_images,
    )


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        agent = run.make_agent(make_policy, hidden=config.hidden, activation=config.activation)
        loss = make_loss(agent, config)
        loss.make_value_estimator(gamma=config.gamma, device=run.device)
        targets = SoftUpdate(loss, tau=config.tau)
        actor = make_optimizer(agent.policy.parameters(), config)
        critics = make_optimizer(
            [*loss.qvalue_network_params.parameters(), *agent.front.parameters()], config
        )
        trains_actor = torch.ones((), device=run.device)

        def step(batch: TensorDict) -> dict[str, Tensor]:
            """One whole cycle, because a step that counted its own calls could not be compiled."""
            errors = []
            for minibatch in batch.chunk(config.policy_delay):
                loss_qvalue, found = loss.value_loss(add_features(agent, minibatch, config.n_step))
                critics.zero_grad()
                update.backward(loss_qvalue)
                critics.step()
                errors.append(found["td_error"].detach().amax(0).sqrt())  # the loss gives their squares
            batch["td_error"] = torch.cat(errors)
            loss_actor, _ = loss.actor_loss(minibatch)
            update.backward(trains_actor * loss_actor, sparing=agent.front)
            actor.step()
            targets.step()
            weights = minibatch.get("priority_weight", torch.ones((), device=run.device))  # 0 on padding
            q_value = agent.unscale_value(found["pred_value"] * weights / weights.mean())
            return {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "q_value": q_value}

        update = Update(step, config, optimizers=[actor, critics], ranks=run.ranks)
        replay, cycle = Replay(agent, config, run.env, run.ranks), config.policy_delay * config.minibatch
        explorer = agent.exploring(LastingNoise(agent.spaces, config.noise_steps, config.noise))
        collector = make_collector(run.env, explorer, config, run.ranks, random_frames=config.random_frames)
        run.track(model=agent, learner=update, loss=loss, replay=replay)

        for batch in run.batches(collector, to_device=False):
            replay.extend(batch)
            actor.schedule(run.progress)
            lr = critics.schedule(run.progress)
            trains_actor.fill_(run.frames >= config.warm_up + config.burn_in * batch.numel() * run.ranks.size)
            for samples in replay.samples(cycle):
                run.log(update(samples, cycle))
            run.log(lr=lr, replay_frames=replay.frames)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
