"""Stable-Baselines3, sb3-contrib and SBX. What is not set here is SB3's default."""

import functools
import time

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

FORKED = functools.partial(SubprocVecEnv, start_method="fork")  # only so that it starts sooner


class Clock(BaseCallback):
    def __init__(self):
        super().__init__()
        self.times = []

    def _on_rollout_start(self):
        self.times.append(time.time())

    _on_training_end = _on_rollout_start

    def _on_step(self):
        return True


class Pool(VecEnv):
    def __init__(self, work):
        import envpool

        self.pool = envpool.make_gymnasium(work.env, num_envs=work.envs, seed=1)
        super().__init__(work.envs, self.pool.observation_space, self.pool.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.pool.send(actions)

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.pool.recv()
        ended, infos = terminated | truncated, [{} for _ in rewards]
        for row in np.flatnonzero(ended):
            infos[row] = {
                "terminal_observation": observations[row].copy(),
                "TimeLimit.truncated": truncated[row],
            }
            observations[row] = self.pool.reset(np.array([row]))[0][0]
        return observations, rewards, ended, infos

    def get_attr(self, *_):
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = close = get_attr


class Ale(Pool):
    """ALE's own vector env, on all cores."""

    def __init__(self, work):
        options = {"autoreset_mode": "SameStep", "reward_clipping": False, "use_fire_reset": False}
        self.pool = gymnasium.make_vec(f"ale_py:{work.env}", work.envs, **options)
        VecEnv.__init__(self, work.envs, self.pool.single_observation_space, self.pool.single_action_space)

    def step_wait(self):
        observations, rewards, terminated, truncated, found = self.pool.recv()
        ended, infos = terminated | truncated, [{} for _ in rewards]
        for row in np.flatnonzero(ended):
            infos[row] = {
                "terminal_observation": found["final_obs"][row],
                "TimeLimit.truncated": truncated[row],
            }
        return observations, rewards, ended, infos


def atari(name):
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ale_py:{name}", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def train(work, batches, vector="dummy", threads=1, library="sb3", device="cpu"):
    torch.set_num_threads(threads)
    if vector in ("envpool", "ale"):
        envs = (Ale if vector == "ale" else Pool)(work)
    else:
        name = f"toolkit.envs:{work.env}" if work.kind == "rooms" else work.env
        maker = functools.partial(atari if work.kind == "cnn" else gymnasium.make, name)
        envs = make_vec_env(
            maker, work.envs, 1, vec_env_cls={"dummy": DummyVecEnv, "subproc": FORKED}[vector]
        )
    algorithm, policy = stable_baselines3.PPO, "CnnPolicy" if work.kind == "cnn" else "MlpPolicy"
    settings = {"n_steps": work.steps, "batch_size": work.minibatch, "n_epochs": work.epochs}
    if work.kind == "a2c":
        algorithm, settings = stable_baselines3.A2C, {"n_steps": work.steps}
    elif work.kind == "sac":
        algorithm = __import__("sbx" if library == "sbx" else "stable_baselines3").SAC
        settings = {"train_freq": work.steps, "gradient_steps": work.steps, "learning_starts": 0}
        settings |= {"batch_size": work.minibatch, "policy_kwargs": {"net_arch": [work.width] * 2}}
    elif work.kind == "rooms":
        policy, settings["policy_kwargs"] = "MultiInputPolicy", {"net_arch": [512, 512]}
    elif work.kind == "lstm":
        from sb3_contrib import RecurrentPPO

        network = {"net_arch": [], "lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
        algorithm, policy, settings = RecurrentPPO, "MlpLstmPolicy", settings | {"policy_kwargs": network}
    elif library == "sbx":
        import flax.linen
        import sbx

        algorithm = sbx.PPO
        settings["policy_kwargs"] = {"net_arch": [64, 64], "activation_fn": flax.linen.tanh}
    clock = Clock()
    algorithm(policy, envs, seed=1, device=device, **settings).learn(batches * work.batch, callback=clock)
    envs.close()
    return {"ends": clock.times[1:]}
