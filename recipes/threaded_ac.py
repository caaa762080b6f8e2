"""Actor-critic with replay: a collector thread and a learner thread share one device.

python recipes/threaded_ac.py --env toolkit/Catch-v0
"""

from dataclasses import dataclass
from typing import Literal

from tensordict import TensorDict
from torch import Tensor
from torchrl.objectives import A2CLoss
from torchrl.objectives.value.functional import vtrace_advantage_estimate

from toolkit.collect import CollectorConfig, CollectorName, replay_collector
from toolkit.config import CriticSettings, Env, RankSettings, setting
from toolkit.learn import Learner, ReplayMemory, add_values, explained_variance
from toolkit.run import EachBatch, Result, Run, main


@dataclass(frozen=True, kw_only=True)
class Config(CollectorConfig, CriticSettings, RankSettings):
    recipe = "threaded_ac"

    env: Env = "toolkit/Catch-v0"
    envs: int = 16
    steps: int = 16
    lr: float = 1e-3
    entropy: float = 0.01
    log_every: int = 2_000
    collector: Literal["thread", CollectorName] = setting(  # type: ignore[assignment]
        "thread", "thread, or any collector of the other recipes; inline is for debugging.", changeable=True
    )
    replay_size: int = setting(20_000, "Frames that the replay memory holds.", least=1)
    replay_ratio: float = setting(2.0, "Frames trained on for each frame collected.", above=0, most=1_000_000)
    minibatch: int = setting(256, "Frames in one update, drawn as runs of --steps.", least=1)


def add_vtrace(batch: TensorDict, gamma: float) -> TensorDict:
    """Advantages and value targets for the present policy, from actions that older ones took."""
    # TorchRL's `VTrace` module would score a freshly drawn action, not the stored one.
    batch["advantage"], batch["value_target"] = vtrace_advantage_estimate(
        gamma,
        log_pi=batch["current_log_prob"].unsqueeze(-1),
        log_mu=batch["action_log_prob"].unsqueeze(-1),
        state_value=batch["state_value"],
        next_state_value=batch["next", "state_value"],
        reward=batch["next", "reward"],
        done=batch["next", "done"],
        terminated=batch["next", "terminated"],
    )
    return batch


def without_drift(advantage: Tensor, ratio: Tensor) -> Tensor:
    """V-trace's advantages, with weights that are cut at 20, and less their weighted mean.

    With weights cut at 1, a critic that expects too much drives the policy away from all stored actions.
    """
    weight, advantage = ratio.clamp(max=20), advantage * ratio.clamp(1, 20)
    return advantage - weight * advantage.sum() / weight.sum().clamp_min(1e-8)


def train(config: Config, each_batch: EachBatch | None = None) -> Result:
    with Run(config, train, each_batch) as run:
        model = run.make_model()
        loss = A2CLoss(
            model.actor,
            model.critic,
            entropy_coeff=config.entropy,
            critic_coeff=config.value_weight,
            loss_critic_type="l2",
            functional=False,
        )
        rows = max(1, config.minibatch // config.steps)
        updates_per_batch = config.replay_ratio * config.envs / rows
        updates = int(updates_per_batch * config.frames / (config.envs * config.steps * run.ranks.size))
        learner = Learner(model, loss, config, updates=updates, ranks=run.ranks)
        replay = ReplayMemory(model, config.replay_size, config.steps)
        threaded = config.collector == "thread"
        collector = replay_collector(run.env, model, config, replay.extend, threaded, run.ranks)
        run.track(model=model, learner=learner, replay=replay)

        # The collector plays the next batch meanwhile, and then waits, which holds the replay ratio.
        for _ in run.batches(collector):
            lr = learner.schedule(run.progress, critic_only=run.epochs < config.burn_in)
            run.log(lr=lr, replay_frames=replay.frames)
            for _ in range(int(updates_per_batch * run.epochs), int(updates_per_batch * (run.epochs + 1))):
                # Ranks draw alike, so each takes its own share of one sample.
                sample = replay.sample(rows * run.ranks.size).chunk(run.ranks.size)[run.ranks.rank]
                sample = add_vtrace(add_values(model, sample.to(run.device)), config.gamma)
                ratio = (sample["current_log_prob"] - sample["action_log_prob"]).exp()
                sample["advantage"] = without_drift(sample["advantage"], ratio.unsqueeze(-1))
                run.log(learner.step(sample), explained_variance=explained_variance(sample))
                run.log(importance_weight=ratio.clamp(max=1).mean())
            collector.update_weights()
    return run.result


if __name__ == "__main__":
    main(Config, train)
