"""Implicit Q-learning: a policy that is better than its log, from the log alone.

python recipes/iql.py --data decisions.csv
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import DiscreteIQLLoss, IQLLoss, SoftUpdate

from toolkit.collect import Rounds
from toolkit.config import Env, QLearningConfig, setting
from toolkit.learn import Replay, Update, add_features, make_optimizer
from toolkit.models import Spaces, TensorDictAgent, perceptron, sampling_actor
from toolkit.run import EachBatch, Result, Run, main

COLLECTING = (
    "collector workers worker_restarts pin_cpus warm_up random_start replay_size replay_ratio priority"
)


def plays_no_episode(config: Any, run: Run) -> str | bool:
    is_played = config.stop_on == "eval" and (config.env != "none" or config.eval_env)
    return not is_played and "only an evaluation in an env plays episodes"


@dataclass(frozen=True, kw_only=True)
class Config(QLearningConfig):
    recipe = "iql"
    without = {
        **dict.fromkeys([*COLLECTING.split(), "info_keys", "burn_in"], "its frames come from --data"),
        "hindsight": "its rewards are the log's",
        "critic_keys": "TorchRL's loss shows the critics only what the policy sees",
    }

    env: Env = "none"
    frames: int = setting(5_000_000, "Rows to train on, counting each every time.", least=1, changeable=True)
    steps: int = 16_384
    warm_up: int = 0
    hidden: tuple[int, ...] = (128, 128)
    layer_norm: bool = True
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    stop_on: Literal["recent", "running", "eval"] = "eval"
    stop_at: float | None = setting(
        None, "Stop when the return reaches this.", changeable=True, ignored=plays_no_episode
    )
    log_every: int = 0
    eval_every: int = 1_000_000
    save_every: int = 1_000_000
    tau: float = setting(0.02, "How fast the target critics follow.", above=0, most=1, search="0.003:0.1:log")
    expectile: float = setting(
        0.8,
        "0.5 values the log's usual action, and more its better ones.",
        least=0.5,
        most=0.99,
        search="0.6:0.9",
    )
    greed: float = setting(
        2.0, "How much more the policy copies better actions; 0 is cloning.", least=0, search="0.5:10:log"
    )
    validation: float = setting(
        0.2,
        "With no env, the share of episodes, from the end, that is held out to pick best.pt.",
        least=0,
        most=0.9,
        ignored=lambda config, run: (config.env != "none" or config.eval_env) and "the env picks best.pt",
    )


def make_policy(spaces: Spaces, **shape: Any) -> ProbabilisticActor:
    return sampling_actor(spaces, **shape)


def make_loss(agent: TensorDictAgent, config: Config) -> IQLLoss:
    spaces, is_box = agent.critic_spaces, bool(agent.spaces.continuous)
    layers: dict[str, Any] = {"activation": config.activation, "layer_norm": config.layer_norm}
    outputs, keys = 1 if is_box else spaces.options, ["state_action_value"]
    # Given one critic, the loss would copy it and draw all its weights anew.
    critics = [
        perceptron(spaces, config.hidden, outputs, keys, with_action=is_box, **layers) for _ in range(2)
    ]
    value = perceptron(spaces, config.hidden, 1, ["state_value"], **layers)
    networks = (agent.policy, [critic.to(agent.device) for critic in critics], value.to(agent.device))
    options = {"expectile": config.expectile, "loss_function": "l2"}
    loss = (
        IQLLoss(*networks, **options)
        if is_box
        else DiscreteIQLLoss(*networks, action_space="categorical", **options)
    )
    del loss.temperature  # it follows the spread of the advantages, so that units do not matter
    loss.register_buffer("temperature", torch.zeros((), device=agent.device))
    return loss


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        agent = run.make_agent(make_policy, hidden=config.hidden, activation=config.activation)
        loss = make_loss(agent, config)
        loss.make_value_estimator(gamma=config.gamma, device=run.device)
        targets = SoftUpdate(loss, tau=config.tau)
        optimizer = make_optimizer([*loss.parameters(), *agent.front.parameters()], config)
        low, high = (torch.tensor(side, device=run.device) for side in agent.spaces.limits)

        def step(batch: TensorDict) -> TensorDict:
            if agent.spaces.continuous:  # tanh never reaches a bound
                batch["action"] = batch["action"].clamp(low.lerp(high, 0.005), high.lerp(low, 0.005))
            terms = loss(add_features(agent, batch, config.n_step))
            update.backward(terms["loss_qvalue"] + terms["loss_value"])
            update.backward(terms["loss_actor"], sparing=agent.front)
            optimizer.step()
            targets.step()
            return terms

        size = max(1, config.envs * config.steps // config.minibatch) * config.minibatch
        updates = config.frames // (config.minibatch * run.ranks.size)
        update = Update(step, config, optimizers=[optimizer], updates=updates, ranks=run.ranks)
        replay = Replay(agent, config, run.env, run.ranks, log=run.read_log(config.validation))
        run.track(model=agent, learner=update, loss=loss, replay=replay)

        for _ in run.batches(Rounds(size)):
            lr = optimizer.schedule(run.progress)
            metrics = update(replay.sample(size), config.minibatch)
            squared_advantage = 2 * run.ranks.mean(torch.tensor(metrics["loss_value"], device=run.device))
            loss.temperature.copy_(config.greed * (squared_advantage + 1e-12).rsqrt())
            run.log(metrics, lr=lr)
    return run.result


if __name__ == "__main__":
    main(Config, train)
