"""d3rlpy's IQL with the toolkit's sizes, rates and updates. It prints its score and its seconds."""

import json
import sys
import time

import gymnasium
import numpy as np

UPDATES = 19_500


def played(policy, env, seed):
    observation, total, is_over = env.reset(seed=seed)[0], 0.0, False
    while not is_over:
        observation, reward, *ends, _ = env.step(policy.predict(observation[None].astype(np.float32))[0])
        total, is_over = total + reward, any(ends)
    return float(total)


if __name__ == "__main__":
    began = time.perf_counter()
    import d3rlpy
    from d3rlpy import preprocessing

    env, file, seed, episodes = json.loads(sys.argv[1])
    d3rlpy.seed(seed)
    log, layers = np.load(file), d3rlpy.models.VectorEncoderFactory([128, 128])
    columns = (log[name].astype(np.float32) for name in ("observations", "actions", "rewards", "terminated"))
    data = d3rlpy.dataset.MDPDataset(*columns, timeouts=log["truncated"] & ~log["terminated"])
    policy = d3rlpy.algos.IQLConfig(
        **{f"{name}_encoder_factory": layers for name in ("actor", "critic", "value")},
        actor_learning_rate=1e-3,
        critic_learning_rate=1e-3,
        actor_optim_factory=d3rlpy.optimizers.AdamFactory(
            lr_scheduler_factory=d3rlpy.optimizers.CosineAnnealingLRFactory(UPDATES)
        ),
        tau=0.02,
        observation_scaler=preprocessing.StandardObservationScaler(),
        action_scaler=preprocessing.MinMaxActionScaler(),
        reward_scaler=preprocessing.ReturnBasedRewardScaler(multiplier=1_000),
    ).create()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    policy.fit(data, UPDATES, UPDATES, **quiet)
    seconds, game = time.perf_counter() - began, gymnasium.make(env)
    print(json.dumps([np.mean([played(policy, game, 100 + i) for i in range(episodes)]), seconds]))
