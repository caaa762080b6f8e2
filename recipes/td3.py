"""TD3: an off-policy actor-critic with a deterministic policy, for continuous actions.

python recipes/td3.py --env Pendulum-v1
"""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor
from torch.optim import Adam
from torchrl.objectives import SoftUpdate, TD3Loss

from toolkit.collect import make_collector
from toolkit.config import Env, setting
from toolkit.learn import OffPolicyConfig, Replay, Update
from toolkit.models import LastingNoise, Spaces, TensorDictAgent, WithinBounds, perceptron
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(OffPolicyConfig):
    recipe = "td3"

    env: Env = "Pendulum-v1"
    lr: float = 1e-3
    eval_sample: bool = setting(
        False, "No effect.", changeable=True, ignored=lambda *_: "the policy is deterministic"
    )
    ranks: int = setting(1, "Learner processes, one for each GPU.", least=1, most=1024, changeable=True)
    hidden: tuple[int, ...] = setting((256, 256), "Widths of the hidden layers.", least=1, most=65_536)
    layer_norm: bool = setting(False, "Normalise the critics' hidden layers.")
    tau: float = setting(0.005, "How fast the target networks follow.", above=0, most=1)
    policy_delay: int = setting(2, "Updates of the critics for each of the actor.", least=1, most=32)
    noise: float = setting(0.1, "Spread of the exploration noise, for an action in [-1, 1].", least=0)
    noise_steps: float = setting(1.0, "Steps that exploration noise lasts.", least=1)
    target_noise: float = setting(0.2, "Spread of the noise on a target's action, likewise.", least=0)
    target_noise_clip: float = setting(0.5, "The most that this noise may be.", least=0)


def make_policy(spaces: Spaces, hidden: tuple[int, ...]) -> TensorDictModule:
    return perceptron(spaces, hidden, spaces.continuous, ["action"], WithinBounds(spaces))


def make_loss(agent: TensorDictAgent, config: Config) -> TD3Loss:
    spaces, keys = agent.spaces, ["state_action_value"]
    critics = [  # given one critic, the loss would copy it and draw all its weights anew
        perceptron(spaces, config.hidden, 1, keys, with_action=True, layer_norm=config.layer_norm)
        for _ in range(2)
    ]
    low, high = (side.to(agent.device) for side in spaces.bounds.values())
    return TD3Loss(
        agent.policy,
        [critic.to(agent.device) for critic in critics],
        bounds=(low, high),
        policy_noise=config.target_noise * (high - low) / 2,  # the loss takes these in the env's units
        noise_clip=config.target_noise_clip * (high - low) / 2,
        loss_function="l2",
        deactivate_vmap=spaces.has_images,
    )


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        agent = run.make_agent(make_policy, hidden=config.hidden)
        loss = make_loss(agent, config)
        loss.make_value_estimator(gamma=config.gamma, device=run.device)
        targets = SoftUpdate(loss, tau=config.tau)
        actor = Adam(agent.parameters(), config.lr)
        critics = Adam(loss.qvalue_network_params.parameters(), config.lr)

        def step(batch: TensorDict) -> dict[str, Tensor]:
            """One whole cycle, because a step that counted its own calls could not be compiled."""
            errors = []
            for minibatch in batch.split(config.minibatch):
                loss_qvalue, found = loss.value_loss(minibatch)
                critics.zero_grad()
                update.backward(loss_qvalue)
                critics.step()
                errors.append(found["td_error"].detach().amax(0).sqrt())  # the loss gives their squares
            batch["td_error"] = torch.cat(errors)
            loss_actor, _ = loss.actor_loss(minibatch)
            update.backward(loss_actor)
            actor.step()
            targets.step()
            return {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "q_value": found["pred_value"]}

        update = Update(step, config, optimizers=[actor, critics], ranks=run.ranks)
        replay, cycle = Replay(agent, config, run.env, run.ranks), config.policy_delay * config.minibatch
        explorer = agent.exploring(LastingNoise(agent.spaces, config.noise_steps, config.noise))
        collector = make_collector(run.env, explorer, config, run.ranks, random_frames=config.random_frames)
        run.track(model=agent, learner=update, loss=loss, replay=replay)

        for batch in run.batches(collector, to_device=False):
            replay.extend(batch)
            for samples in replay.samples(cycle):
                run.log(update(samples, cycle))
            run.log(replay_frames=replay.frames)
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
